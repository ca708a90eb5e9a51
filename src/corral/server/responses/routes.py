"""The routes under /v1/responses."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Response

from corral.core.errors import InvalidRequestError
from corral.server import wire
from corral.server.access import caller
from corral.server.responses import calls
from corral.server.responses.bodies import ResponseBody
from corral.server.responses.store import Shelf
from corral.server.service import Ready

router = APIRouter(prefix="/v1/responses")


async def _own_shelf(service: Ready) -> Shelf:
    return service.responses.shelf(caller().tenant)


OwnShelf = Annotated[Shelf, Depends(_own_shelf)]


@router.post("")
async def respond(body: ResponseBody, service: Ready, shelf: OwnShelf) -> Response:
    return await service.answer(body, partial(calls.translate, shelf=shelf))


@router.post("/input_tokens")
async def count_input_tokens(body: ResponseBody, service: Ready, shelf: OwnShelf) -> Response:
    return await service.answer(body, partial(calls.count, shelf=shelf))


@router.get("/{response_id}")
async def get_response(response_id: str, shelf: OwnShelf, stream: bool = False) -> Response:
    if stream:
        raise InvalidRequestError("stream is not supported here; a stored response comes whole.")
    return wire.json_response(shelf.response(response_id))


@router.delete("/{response_id}")
async def delete_response(response_id: str, shelf: OwnShelf) -> Response:
    shelf.delete(response_id)
    return wire.json_response({"id": response_id, "object": "response", "deleted": True})
