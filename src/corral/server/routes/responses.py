"""The routes of OpenAI's Responses API, under /v1/responses."""

from functools import partial

from fastapi import APIRouter, Response

from corral.apis.responses import convert
from corral.apis.responses.protocol import ResponsesRequest
from corral.core.errors import InvalidRequestError
from corral.server.serving import Ready
from corral.server.sse import json_response

router = APIRouter(prefix="/v1/responses")


@router.post("")
async def respond(body: ResponsesRequest, serving: Ready) -> Response:
    return await serving.answer(body, partial(convert.translate, stored=serving.stored_responses))


@router.post("/input_tokens")
async def count_input_tokens(body: ResponsesRequest, serving: Ready) -> Response:
    return await serving.answer(body, partial(convert.count, stored=serving.stored_responses))


@router.get("/{response_id}")
async def get_response(response_id: str, serving: Ready, stream: bool = False) -> Response:
    if stream:
        raise InvalidRequestError("stream is not supported here; a stored response comes whole.")
    return json_response(serving.stored_responses.response(response_id))


@router.delete("/{response_id}")
async def delete_response(response_id: str, serving: Ready) -> Response:
    serving.stored_responses.delete(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})
