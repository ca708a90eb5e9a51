"""Errors in OpenAI's shape."""

from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError


def error_body(error: HttpError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}
