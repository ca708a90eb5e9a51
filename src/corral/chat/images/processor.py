"""Turns an image in a request into the tokens that stand for it in the prompt."""

import logging
from functools import partial
from typing import TYPE_CHECKING

from corral.chat.images import load
from corral.config.load_spec import LoadSpec
from corral.core.cancellation import check_cancelled
from corral.core.errors import InvalidRequestError, ModelError
from corral.core.types import Image, ImageGrid
from corral.engine.prompt import TokensWithImages
from corral.engine.tokens import image_tokens

if TYPE_CHECKING:
    from corral.chat.images.encoder import ImageEncoder, TextModel

log = logging.getLogger(__name__)


class ImageProcessor:
    """Tokenizes the images of one model, or refuses them if the model has no projector.

    Only llama.cpp's models take images. Other backends pass None as the model.
    """

    def __init__(self, model: "TextModel | None", load_spec: LoadSpec) -> None:
        self._settings = load_spec.settings
        self._encoder = _open_encoder(model, load_spec)
        self.supports_images = self._encoder is not None

    def tokenize(self, source: str | bytes, cache_salt: str = "") -> TokensWithImages:
        """Return the tokens for an image file's bytes or URL. The embeddings wait until the engine asks for them."""
        check_cancelled()
        encoder = self._encoder
        if encoder is None:
            raise InvalidRequestError(
                "This model cannot see images. Choose a vision model, with its projector beside it "
                "or named by the mmproj setting."
            )
        file = encoder.identify(load.read(source, self._settings), cache_salt)
        tokens: list[int] = []
        images = {}
        for index, part in enumerate(encoder.layout(file)):
            if isinstance(part, ImageGrid):
                images[len(tokens)] = Image(part, partial(encoder.encode, file, index))
                tokens += image_tokens(b"%b %d %d" % (file.digest, index, part.cells), part.cells, part.span)
            else:
                tokens += part
        return tokens, images


def _open_encoder(model: "TextModel | None", load_spec: LoadSpec) -> "ImageEncoder | None":
    """Load the model's projector, if it has one.

    An unusable projector fails the load only if the settings name it, and not if it merely lies beside the model.
    """
    if not (model and load_spec.mmproj):
        return None
    from corral.chat.images.encoder import ImageEncoder  # It loads Pillow and libmtmd, which few models need.

    try:
        return ImageEncoder(model, load_spec.mmproj, load_spec.settings.image_pixels)
    except ModelError as error:
        if load_spec.settings.mmproj:
            raise
        log.warning("%s Until then the model cannot see images.", error)
        return None
