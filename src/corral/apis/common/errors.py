"""Gives each error its HTTP status. An API only chooses the format of the body."""

from collections.abc import Mapping

from corral.core.errors import (
    ContextOverflowError,
    CorralError,
    EngineClosedError,
    ExtractionError,
    InvalidRequestError,
    ModelNotFoundError,
    ModelTooLargeError,
)

RETRY_SHORTLY = {"Retry-After": "1"}


class HttpError(CorralError):
    """An error with an HTTP status. `code` is OpenAI's name for the cause, where it has one."""

    def __init__(
        self, status: int, message: str, code: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        # The message may quote a client's text, which may hold half a surrogate pair.
        super().__init__(message.encode(errors="replace").decode())
        self.status, self.code, self.headers = status, code, headers
        self.overflow: ContextOverflowError | None = None
        """The cause, if the prompt exceeded the context length. Some APIs report its sizes."""

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        """Convert any exception. One of an unknown type gets the status 500."""
        match error:
            case HttpError():
                return error
            case ContextOverflowError():
                refusal = cls(400, str(error), "context_length_exceeded")
                refusal.overflow = error
                return refusal
            case EngineClosedError():
                message = "The server is stopping, and this request had not started. Try again shortly."
                return cls(503, message, "server_stopping", RETRY_SHORTLY)
            case InvalidRequestError():
                return cls(400, str(error))
            case ModelTooLargeError():  # It would fail again, and clients repeat a request that gets a 500.
                return cls(400, str(error), "model_too_large")
            case ExtractionError():
                return cls(422, str(error), "json_validate_failed")
            case ModelNotFoundError():
                return cls(404, str(error), "model_not_found")
        return cls(500, str(error))
