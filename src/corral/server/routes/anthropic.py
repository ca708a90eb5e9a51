"""The routes under /v1/messages."""

from fastapi import APIRouter, Response

from corral.apis.anthropic import convert
from corral.apis.anthropic.protocol import MessagesRequest
from corral.server.state import Ready

router = APIRouter(prefix="/v1/messages")


@router.post("")
async def create_message(body: MessagesRequest, service: Ready) -> Response:
    return await service.answer(body, convert.translate)


@router.post("/count_tokens")
async def count_tokens(body: MessagesRequest, service: Ready) -> Response:
    return await service.answer(body, convert.count)
