"""Everything that Corral raises on purpose. A message is one line that names the cause and the remedy."""


class CorralError(Exception):
    """The base of Corral's errors."""


class InvalidRequestError(CorralError, ValueError):
    """The request or a setting is wrong; sending it again cannot help."""


class ContextOverflowError(InvalidRequestError):
    """The input, of `tokens`, is too long for the window, of `context` tokens."""

    def __init__(self, message: str, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.context = tokens, context


class ExtractionError(CorralError):
    """A reply was cut short, or obeyed its class's schema but not the class's own validators."""

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class ModelNotFoundError(CorralError, LookupError):
    """No model goes by this name."""


class ModelError(CorralError):
    """The model is damaged, is of a kind that Corral cannot run, or does not fit in memory."""


class DownloadError(CorralError):
    """A model could not be fetched or stored."""


class WorkerError(CorralError):
    """The model's process failed or stopped while it held the request."""


def by_name(name: str) -> type[CorralError]:
    """The class of an error that crossed from a worker process."""
    kinds = (InvalidRequestError, ContextOverflowError, ModelError)
    return next((kind for kind in kinds if kind.__name__ == name), WorkerError)
