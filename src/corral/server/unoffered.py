"""Routes that another server has and Corral does not. Each answers 501, with what to do instead."""

from fastapi import APIRouter

from corral.apis.common.errors import HttpError


def not_offered(router: APIRouter, methods: str, path: str, reason: str) -> None:
    @router.api_route(path, methods=methods.split(), include_in_schema=False)
    async def refuse() -> None:
        raise HttpError(501, reason)
