"""Errors in Ollama's shape."""

from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError


def error_body(error: HttpError) -> Json:
    return {"error": str(error)}
