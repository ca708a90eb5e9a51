"""From an image in a message to its cells in the prompt."""

from functools import partial

from corral.chat import image_sources
from corral.core.errors import InvalidRequestError
from corral.core.loading import Loading
from corral.engine.tokens import image_tokens
from corral.llama.image import Grid, Image
from corral.llama.model import Model


class Sight:
    def __init__(self, model: Model | None, loading: Loading) -> None:
        """Only a model on llama.cpp can see."""
        self.sees = bool(model and loading.mmproj)
        if model and loading.mmproj:
            from corral.chat.image_encoder import (
                ImageEncoder,
            )  # With Pillow and libmtmd, which few models need.

            self._encoder = ImageEncoder(model, loading.mmproj, loading.settings.image_pixels)
        self._settings = loading.settings

    def look(self, source: str | bytes, tenant: str = "") -> tuple[list[int], dict[int, Image]]:
        """The tokens that stand for a file's bytes or a URL, and the images among them, as `Tokenised` has them."""
        if not self.sees:
            raise InvalidRequestError(
                "This model cannot see images. Choose a vision model, with its projector beside it "
                "or named by the mmproj setting."
            )
        file = self._encoder.identify(image_sources.read(source, self._settings), tenant)
        tokens: list[int] = []
        images = {}
        for index, part in enumerate(self._encoder.layout(file)):
            if isinstance(part, Grid):
                images[len(tokens)] = Image(part, partial(self._encoder.encode, file, index))
                tokens += image_tokens(
                    b"%b %d %d" % (file.identity, index, part.cells), part.cells, part.span
                )
            else:
                tokens += part
        return tokens, images
