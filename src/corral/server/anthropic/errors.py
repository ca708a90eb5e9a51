"""Errors in Anthropic's shape."""

from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: HttpError) -> Json:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    if overflow := error.overflow:
        # Claude Code compacts its history when it reads these words, by as much as these numbers say.
        message = f"prompt is too long: {overflow.tokens} tokens > {overflow.context - 1} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}
