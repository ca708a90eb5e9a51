"""Errors in Anthropic's shape."""

import re

from corral.server.failures import HttpError
from corral.server.wire import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_SIZES = re.compile(r"maximum context length is (\d+) tokens\D+(\d+) tokens")


def error_body(error: HttpError) -> Json:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = _too_long(str(error)) if error.code == "context_length_exceeded" else str(error)
    return {"type": "error", "error": {"type": kind, "message": message}}


def _too_long(message: str) -> str:
    """Claude Code compacts its history when it reads these words, by as much as these numbers say."""
    if sizes := _SIZES.search(message):
        return f"prompt is too long: {sizes[2]} tokens > {int(sizes[1]) - 1} maximum. Shorten it, or raise --context."
    return f"prompt is too long: {message}"
