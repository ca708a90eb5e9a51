"""A sequence's way through an image: it waits for the encoder, and then computes the embeddings like tokens.

An image is encoded only when a sequence comes to it, so one that is found in the cache costs nothing.
"""

from concurrent.futures import Future

from corral.core.errors import ModelError
from corral.core.types import Floats
from corral.engine.sched.output import ImageCells
from corral.engine.sequence import Sequence
from corral.engine.tokens import cut_before, position


class ImageEncodeError(ModelError):
    """An image could not be encoded. Its sequence must be removed; the others go on."""

    def __init__(self, sequence: Sequence, cause: BaseException) -> None:
        super().__init__(str(cause))
        self.sequence = sequence


def encode(sequence: Sequence) -> Future[Floats] | None:
    """Get the embeddings of the image that the sequence has come to, if any. Gives what it must wait for."""
    if sequence.embeddings is None and (image := sequence.image):
        encoding = sequence.encoding = sequence.encoding or image.encode()
        if encoding.done():
            if error := encoding.exception():
                raise ImageEncodeError(sequence, error)
            sequence.encoding, sequence.embeddings = None, encoding.result()
    return sequence.encoding


def abandon(sequence: Sequence) -> None:
    """It leaves its lane. An image that still waits for the encoder would hold up those behind it."""
    if sequence.encoding:
        sequence.encoding.cancel()
    sequence.encoding = sequence.embeddings = None


def take_cells(sequence: Sequence, count: int) -> ImageCells | None:
    """The next `count`, if they are an image's."""
    embeddings = sequence.embeddings
    if embeddings is None:
        return None
    start = cut_before(sequence.tokens, sequence.num_computed_tokens)
    grid, done = sequence.images[start].grid, sequence.num_computed_tokens - start
    if done + count == grid.cells:
        sequence.embeddings = None
    positions = grid.at(position(sequence.tokens, start))
    return ImageCells(embeddings[done : done + count], positions[:, done : done + count], grid.causal)
