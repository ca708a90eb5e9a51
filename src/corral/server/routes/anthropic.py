"""The routes of Anthropic's Messages API, under /v1/messages."""

from fastapi import APIRouter, Response

from corral.apis.anthropic import convert
from corral.apis.anthropic.protocol import MessagesRequest
from corral.server.serving import Ready

router = APIRouter(prefix="/v1/messages")


@router.post("")
async def create_message(body: MessagesRequest, serving: Ready) -> Response:
    return await serving.answer(body, convert.translate)


@router.post("/count_tokens")
async def count_tokens(body: MessagesRequest, serving: Ready) -> Response:
    return await serving.answer(body, convert.count)
