"""Takes an image file through the projector, and remembers each stage by the file's content.

A client sends every image again with each turn. So a known one is not even decoded, unless the engine finds that
it must compute its cells.
"""

import hashlib
import logging
import math
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Lock

import numpy as np
from cachetools import LRUCache, cached

from corral.chat.images import load
from corral.config.load_spec import LoadSpec
from corral.core.errors import InvalidRequestError, ModelError
from corral.core.files import persistent_stamp
from corral.core.types import KEPT_EMBEDDINGS_BYTES, Floats, Image, ImageGrid
from corral.engine.prompt import TokensWithImages
from corral.engine.tokens import image_tokens
from corral.llama.model import Model
from corral.llama.mtmd import Layout, Projector, Slices

_KEPT_LAYOUTS = 1024
# Enough to last from a request's arrival to its encoding, as a rule. They are cut again if not.
_KEPT_SLICES = 2


@dataclass(frozen=True)
class ImageFile:
    content: bytes
    identity: bytes
    """A hash of all that shapes its embeddings or says who may reuse them."""


def _key(file: ImageFile, index: int = 0) -> tuple[bytes, int]:
    return file.identity, index


class ImageEncoder:
    """Safe from any thread."""

    def __init__(self, model: Model, path: Path, most_pixels: int) -> None:
        self._projector = Projector(path, model)
        self._most_pixels, self._token_budget = most_pixels, model.token_budget
        self._identity = persistent_stamp(path)
        self._thread = ThreadPoolExecutor(1)
        self.layout = cached(LRUCache(_KEPT_LAYOUTS), _key, Lock())(self._lay_out)
        self._slices = cached(LRUCache(_KEPT_SLICES), _key, Lock())(self._cut)
        embeddings = LRUCache[object, Floats](KEPT_EMBEDDINGS_BYTES, getsizeof=lambda rows: rows.nbytes)
        self._embeddings = cached(embeddings, _key)(self._embed)

    def identify(self, content: bytes, cache_salt: str) -> ImageFile:
        identity = hashlib.sha256(ascii((self._identity, cache_salt)).encode())
        identity.update(content)
        return ImageFile(content, identity.digest())

    def encode(self, file: ImageFile, index: int) -> Future[Floats]:
        """The embeddings of the slice at that place in the layout."""
        return self._thread.submit(self._embeddings, file, index)

    def _embed(self, file: ImageFile, index: int) -> Floats:
        return self._projector.encode(self._slices(file), index)

    def _lay_out(self, file: ImageFile) -> Layout:
        return self._slices(file).layout

    def _cut(self, file: ImageFile) -> Slices:
        """A slice that is not causal must fit one step. Where its size follows the picture's, scale that down."""
        picture, before = load.decode(file.content, self._most_pixels), math.inf
        while True:
            slices = self._projector.cut(np.asarray(picture))
            whole = [part.cells for part in slices.layout if isinstance(part, ImageGrid) and not part.causal]
            cells = max(whole, default=0)
            if cells <= self._token_budget:
                return slices
            if min(picture.size) == 1:
                raise InvalidRequestError(
                    f"This model computes an image's {cells} tokens at once, but a step has only "
                    f"{self._token_budget}. Raise --batch-tokens."
                )
            # A projector that scaled the picture down itself gives as many cells again.
            picture = load.scaled(picture, 0.5 if cells == before else math.sqrt(self._token_budget / cells))
            before = cells


# MERGED: From an image in a message to its cells in the prompt.


log = logging.getLogger(__name__)


class ImageProcessor:
    def __init__(self, model: Model | None, loading: LoadSpec) -> None:
        """Only a model on llama.cpp can see."""
        self._settings = loading.settings
        self.sees = bool(model and loading.mmproj and self._open(model, loading.mmproj))

    def _open(self, model: Model, projector: Path) -> bool:
        """One that nobody named must not keep its model from loading."""

        try:
            self._encoder = ImageEncoder(model, projector, self._settings.image_pixels)
        except ModelError as error:
            if self._settings.mmproj:
                raise
            log.warning("%s Until then the model cannot see images.", error)
            return False
        return True

    def look(self, source: str | bytes, cache_salt: str = "") -> TokensWithImages:
        """The tokens that stand for a file's bytes or a URL."""
        if not self.sees:
            raise InvalidRequestError(
                "This model cannot see images. Choose a vision model, with its projector beside it "
                "or named by the mmproj setting."
            )
        file = self._encoder.identify(load.read(source, self._settings), cache_salt)
        tokens: list[int] = []
        images = {}
        for index, part in enumerate(self._encoder.layout(file)):
            if isinstance(part, ImageGrid):
                images[len(tokens)] = Image(part, partial(self._encoder.encode, file, index))
                tokens += image_tokens(
                    b"%b %d %d" % (file.identity, index, part.cells), part.cells, part.span
                )
            else:
                tokens += part
        return tokens, images
