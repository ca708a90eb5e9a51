"""Errors in OpenAI's shape."""

from corral.server.failures import HttpError
from corral.server.wire import Json


def error_body(error: HttpError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}
