"""Errors in OpenAI's shape."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from corral.core.declared import explain
from corral.core.errors import ContextOverflowError, CorralError, InvalidRequestError, ModelNotFoundError
from corral.server.wire import json_response


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    status, code, message = 500, None, str(error)
    match error:
        case ContextOverflowError():
            status, code = 400, "context_length_exceeded"
        case InvalidRequestError():
            status = 400
        case ModelNotFoundError():
            status, code = 404, "model_not_found"
        case RequestValidationError():
            status, message = 400, _explain_body(error)
        case HTTPException(status_code=404):
            status, message = 404, "There is no such route. GET /openapi.json lists them."
        case HTTPException():
            status, message = error.status_code, error.detail
    kind = "server_error" if status >= 500 else "invalid_request_error"
    # The message may quote a client's text, which may hold half a surrogate pair.
    message = message.encode(errors="replace").decode()
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _explain_body(error: RequestValidationError) -> str:
    faults = error.errors()
    if faults[0]["type"] == "json_invalid":
        return f"The body is not valid JSON: {faults[0]['ctx']['error']} at character {faults[0]['loc'][-1]}."
    if faults[0]["loc"] == ("body",) and faults[0]["type"] != "value_error":
        return "The body must be a JSON object, sent as application/json."
    return explain({**fault, "loc": fault["loc"][1:]} for fault in faults)


def install(app: FastAPI) -> None:
    async def respond(_: Request, error: Exception) -> Response:
        status, body = describe(error)
        return json_response(body, status, getattr(error, "headers", None))

    for kind in (CorralError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, respond)
