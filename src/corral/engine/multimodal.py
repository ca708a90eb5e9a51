"""Images in a prefill. A sequence waits for the image encoder, and then computes the embeddings like tokens.

An image is encoded only when a prefill reaches it, so an image that the prefix cache holds costs nothing.
"""

from concurrent.futures import Future

from msgspec import Struct

from corral.core.errors import ModelError
from corral.core.types import Floats, Positions
from corral.engine.sequence import Sequence
from corral.engine.tokens import cut_before, position


class ImageEncodeError(ModelError):
    """An image could not be encoded. Its sequence must be removed, and the others can go on."""

    def __init__(self, sequence: Sequence, cause: BaseException) -> None:
        super().__init__(str(cause))
        self.sequence = sequence


class ImageCells(Struct, frozen=True):
    """The embeddings and positions of consecutive cells of one image."""

    embeddings: Floats
    positions: Positions
    causal: bool


class ImageEncodings:
    """The encoder's output for the image that each running sequence has reached, pending or ready."""

    def __init__(self) -> None:
        self._pending: dict[Sequence, Future[Floats]] = {}
        self._ready: dict[Sequence, Floats] = {}

    def poll(self, sequence: Sequence) -> Future[Floats] | None:
        """Start or collect the encoding of the sequence's current image. Return it if it is still pending."""
        if sequence in self._ready or not (image := sequence.current_image):
            return None
        if sequence not in self._pending:
            self._pending[sequence] = image.encode()
        encoding = self._pending[sequence]
        if not encoding.done():
            return encoding
        if error := encoding.exception():
            raise ImageEncodeError(sequence, error)
        self._ready[sequence] = self._pending.pop(sequence).result()
        return None

    def is_pending(self, sequence: Sequence) -> bool:
        """Whether the sequence was waiting for the encoder when it was last polled."""
        return sequence in self._pending

    def take_cells(self, sequence: Sequence, count: int) -> ImageCells | None:
        """Return the sequence's next `count` cells if they belong to an image. Its last cell frees the image."""
        embeddings = self._ready.get(sequence)
        if embeddings is None:
            return None
        image_start = cut_before(sequence.tokens, sequence.num_computed_tokens)
        grid, done = sequence.images[image_start].grid, sequence.num_computed_tokens - image_start
        if done + count == grid.cells:
            del self._ready[sequence]
        positions = grid.at(position(sequence.tokens, image_start))
        return ImageCells(embeddings[done : done + count], positions[:, done : done + count], grid.causal)

    def discard(self, sequence: Sequence) -> None:
        """Forget a sequence that stops running, and cancel its encoding, which would delay those behind it."""
        if encoding := self._pending.pop(sequence, None):
            encoding.cancel()
        self._ready.pop(sequence, None)
