"""The routes under /v1/messages."""

from fastapi import APIRouter, Response

from corral.server.anthropic import calls
from corral.server.anthropic.bodies import MessagesBody
from corral.server.service import Ready

router = APIRouter(prefix="/v1/messages")


@router.post("")
async def create_message(body: MessagesBody, service: Ready) -> Response:
    return await service.answer(body, calls.translate)


@router.post("/count_tokens")
async def count_tokens(body: MessagesBody, service: Ready) -> Response:
    return await service.answer(body, calls.count)
