"""The status of each error. A dialect only chooses the shape of the body."""

from collections.abc import Mapping

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from corral.config.base import explain
from corral.core.errors import ContextOverflowError, CorralError, InvalidRequestError, ModelNotFoundError

RETRY_SHORTLY = {"Retry-After": "1"}


class HttpError(CorralError):
    """`code` is OpenAI's name for the cause, where it has one."""

    def __init__(
        self, status: int, message: str, code: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        # The message may quote a client's text, which may hold half a surrogate pair.
        super().__init__(message.encode(errors="replace").decode())
        self.status, self.code, self.headers = status, code, headers
        self.overflow: ContextOverflowError | None = None
        """The cause, if it is one, for the dialects that report its sizes."""

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        match error:
            case HttpError():
                return error
            case ContextOverflowError():
                refusal = cls(400, str(error), "context_length_exceeded")
                refusal.overflow = error
                return refusal
            case InvalidRequestError():
                return cls(400, str(error))
            case ModelNotFoundError():
                return cls(404, str(error), "model_not_found")
            case RequestValidationError():
                return cls(400, _explain_body(error))
            case HTTPException(status_code=404):
                return cls(404, "There is no such route. GET /openapi.json lists them.")
            case HTTPException():
                return cls(error.status_code, error.detail, headers=error.headers)
        return cls(500, str(error))


def _explain_body(error: RequestValidationError) -> str:
    faults = error.errors()
    if faults[0]["type"] == "json_invalid":
        return f"The body is not valid JSON: {faults[0]['ctx']['error']} at character {faults[0]['loc'][-1]}."
    if faults[0]["loc"] == ("body",) and faults[0]["type"] != "value_error":
        kind = "list" if faults[0]["type"] == "list_type" else "object"
        return f"The body must be a JSON {kind}, sent as application/json."
    return explain({**fault, "loc": fault["loc"][1:]} for fault in faults)
