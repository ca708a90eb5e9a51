"""From an image in a message to its cells in the prompt."""

import logging
from functools import partial
from pathlib import Path

from corral.chat.images import load
from corral.chat.splicing import TokensWithImages
from corral.config.load_spec import LoadSpec
from corral.core.errors import InvalidRequestError, ModelError
from corral.core.types import Image, ImageGrid
from corral.engine.tokens import image_tokens
from corral.llama.model import Model

log = logging.getLogger(__name__)


class ImageProcessor:
    def __init__(self, model: Model | None, loading: LoadSpec) -> None:
        """Only a model on llama.cpp can see."""
        self._settings = loading.settings
        self.sees = bool(model and loading.mmproj and self._open(model, loading.mmproj))

    def _open(self, model: Model, projector: Path) -> bool:
        """One that nobody named must not keep its model from loading."""
        from corral.chat.images.processor import (
            ImageEncoder,  # With Pillow and libmtmd, which few models need.
        )

        try:
            self._encoder = ImageEncoder(model, projector, self._settings.image_pixels)
        except ModelError as error:
            if self._settings.mmproj:
                raise
            log.warning("%s Until then the model cannot see images.", error)
            return False
        return True

    def look(self, source: str | bytes, tenant: str = "") -> TokensWithImages:
        """The tokens that stand for a file's bytes or a URL."""
        if not self.sees:
            raise InvalidRequestError(
                "This model cannot see images. Choose a vision model, with its projector beside it "
                "or named by the mmproj setting."
            )
        file = self._encoder.identify(load.read(source, self._settings), tenant)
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
