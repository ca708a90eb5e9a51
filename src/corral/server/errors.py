"""The errors that the server itself answers with, and FastAPI's errors in the same form."""

from fastapi import APIRouter
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from corral.apis.common.errors import RETRY_SHORTLY, HttpError
from corral.config.base import explain


class NoKeyError(HttpError):
    """The request has no API key, or one that the server does not accept."""

    def __init__(self, *, was_sent: bool) -> None:
        cause = "The API key is wrong or revoked." if was_sent else "This server needs an API key."
        remedy = "Send one as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        super().__init__(401, f"{cause} {remedy}", "invalid_api_key", {"WWW-Authenticate": "Bearer"})


class OverLimitError(HttpError):
    """The request exceeds the field of `RequestLimits` that is named `limit`."""

    def __init__(self, status: int, what: str, limit: str, most: int) -> None:
        flag = "--" + limit.replace("_", "-")
        remedy = "Try again shortly" if status == 429 else "Send less"
        message = f"{what}, and the limit is {most:,}. {remedy}, or raise {flag}."
        super().__init__(status, message, limit, RETRY_SHORTLY if status == 429 else None)


def as_http_error(error: Exception) -> HttpError:
    """Give a status and a message to an error of Corral's, FastAPI's or Starlette's."""
    match error:
        case RequestValidationError():
            return HttpError(400, _explain_body(error))
        case HTTPException(status_code=404):
            return HttpError(404, "There is no such route. GET /openapi.json lists them.")
        case HTTPException():
            return HttpError(error.status_code, error.detail, headers=error.headers)
    return HttpError.of(error)


def _explain_body(error: RequestValidationError) -> str:
    faults = error.errors()
    if faults[0]["type"] == "json_invalid":
        return f"The body is not valid JSON: {faults[0]['ctx']['error']} at character {faults[0]['loc'][-1]}."
    if faults[0]["loc"] == ("body",) and faults[0]["type"] != "value_error":
        kind = "list" if faults[0]["type"] == "list_type" else "object"
        return f"The body must be a JSON {kind}, sent as application/json."
    return explain({**fault, "loc": fault["loc"][1:]} for fault in faults)


def not_offered(router: APIRouter, methods: str, path: str, reason: str) -> None:
    """Add a route that another server has and Corral does not. It answers 501, with what to do instead."""

    @router.api_route(path, methods=methods.split(), include_in_schema=False)
    async def refuse() -> None:
        raise HttpError(501, reason)
