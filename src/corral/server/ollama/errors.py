"""Errors in Ollama's shape."""

from corral.server.failures import HttpError
from corral.server.wire import Json


def error_body(error: HttpError) -> Json:
    return {"error": str(error)}
