"""The routes under /v1/responses."""

from functools import partial

from fastapi import APIRouter, Response

from corral.apis.responses import convert
from corral.apis.responses.protocol import ResponsesRequest
from corral.core.errors import InvalidRequestError
from corral.server.sse import json_response
from corral.server.state import Ready

router = APIRouter(prefix="/v1/responses")


@router.post("")
async def respond(body: ResponsesRequest, service: Ready) -> Response:
    return await service.answer(body, partial(convert.translate, shelf=service.shelf))


@router.post("/input_tokens")
async def count_input_tokens(body: ResponsesRequest, service: Ready) -> Response:
    return await service.answer(body, partial(convert.count, shelf=service.shelf))


@router.get("/{response_id}")
async def get_response(response_id: str, service: Ready, stream: bool = False) -> Response:
    if stream:
        raise InvalidRequestError("stream is not supported here; a stored response comes whole.")
    return json_response(service.shelf.response(response_id))


@router.delete("/{response_id}")
async def delete_response(response_id: str, service: Ready) -> Response:
    service.shelf.delete(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})
