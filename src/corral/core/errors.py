"""The exceptions that Corral raises on purpose. A message is one line that names the cause and the remedy."""


class CorralError(Exception):
    """The base class of Corral's errors."""


class InvalidRequestError(CorralError, ValueError):
    """An argument, option or setting is wrong, so sending the same request again cannot help."""


class ContextOverflowError(InvalidRequestError):
    """The input is longer than the context length. `tokens` is the input's length, and `context` the limit."""

    def __init__(self, message: str, tokens: int = 0, context: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.context = tokens, context


class EngineClosedError(InvalidRequestError):
    """The engine was closed before the request could start. A server's client may send it again after a restart."""


class ExtractionError(CorralError):
    """A reply or a tool call could not be parsed. `text` holds what the model wrote.

    It was cut short, or it broke a rule that no grammar can enforce, such as `uniqueItems` or a pydantic validator.
    """

    def __init__(self, message: str, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class ModelNotFoundError(CorralError, LookupError):
    """No model has the requested name."""


class ModelError(CorralError):
    """The model is damaged, is of a kind that Corral cannot run, or does not fit in memory."""


class ModelTooLargeError(ModelError):
    """The model does not fit in memory with the settings that it was given."""


class DownloadError(CorralError):
    """A model could not be downloaded or stored."""


class WorkerError(CorralError):
    """The model's worker process failed or stopped while it held the request."""


def by_name(name: str) -> type[CorralError]:
    """Return the class of an error that a worker process sent by name. Any other error is a `WorkerError`."""
    kinds = (
        InvalidRequestError,
        ContextOverflowError,
        ExtractionError,
        ModelError,
        ModelTooLargeError,
        DownloadError,
        EngineClosedError,
    )
    return next((kind for kind in kinds if kind.__name__ == name), WorkerError)
