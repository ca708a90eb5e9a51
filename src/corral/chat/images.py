"""From an image in a message to its cells in the prompt."""

from corral.core.errors import InvalidRequestError
from corral.core.loading import Loading
from corral.llama.model import Model
from corral.llama.projector import Image


class Sight:
    def __init__(self, model: Model, loading: Loading) -> None:
        self.sees = False

    def look(self, source: str | bytes) -> tuple[list[int], dict[int, Image]]:
        """The tokens that stand for a file's bytes or a URL, and the images among them, as `Tokenised` has them."""
        raise InvalidRequestError("This model cannot see images.")
