"""The errors with which a request is turned away."""

from fastapi import APIRouter

from corral.apis.common.errors import RETRY_SHORTLY, HttpError


class NoKeyError(HttpError):
    def __init__(self, *, was_sent: bool) -> None:
        cause = "The API key is wrong or revoked." if was_sent else "This server needs an API key."
        remedy = "Send one as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        super().__init__(401, f"{cause} {remedy}", "invalid_api_key", {"WWW-Authenticate": "Bearer"})


class OverLimitError(HttpError):
    """`limit` is the name of a field of `RequestLimits`."""

    def __init__(self, status: int, what: str, limit: str, most: int) -> None:
        flag = "--" + limit.replace("_", "-")
        remedy = "Try again shortly" if status == 429 else "Send less"
        message = f"{what}, and the limit is {most:,}. {remedy}, or raise {flag}."
        super().__init__(status, message, limit, RETRY_SHORTLY if status == 429 else None)


# MERGED: Routes that another server has and Corral does not. Each answers 501, with what to do instead.


def not_offered(router: APIRouter, methods: str, path: str, reason: str) -> None:
    @router.api_route(path, methods=methods.split(), include_in_schema=False)
    async def refuse() -> None:
        raise HttpError(501, reason)
