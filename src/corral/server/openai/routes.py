"""The routes under /v1."""

import asyncio
import base64
import struct

from fastapi import APIRouter, Response

from corral.client import requests
from corral.client.results import Reply
from corral.core.errors import ModelNotFoundError
from corral.core.events import Usage
from corral.core.requests import Generate
from corral.server import wire
from corral.server.openai.bodies import ChatBody, CompletionBody, EmbeddingBody, RerankBody
from corral.server.openai.replies import ChatWriter, CompletionWriter, Json, Writer, warned
from corral.server.service import Ready, Service

router = APIRouter(prefix="/v1")


@router.post("/chat/completions")
async def chat(body: ChatBody, service: Ready) -> Response:
    model = service.model(body.model)
    request = requests.chat(body.messages, body.options())
    return await _generate(service, model, request, ChatWriter(model, body), body.stream)


@router.post("/completions")
async def complete(body: CompletionBody, service: Ready) -> Response:
    model = service.model(body.model)
    request = requests.complete(body.prompt, body.options(), body.echo)
    return await _generate(service, model, request, CompletionWriter(model, body), body.stream)


async def _generate(
    service: Service, model: str, request: Generate, writer: Writer, stream: bool
) -> Response:
    if not stream:
        return wire.json_response(writer.whole(Reply.collect(await service.engine.run(model, request))))
    events = service.engine.events(model, request)
    await anext(events)  # `Started`. A bad request raises here, while it can still get its status.
    return wire.event_stream(writer.chunks(events))


@router.post("/embeddings")
async def embed(body: EmbeddingBody, service: Ready) -> Response:
    model = service.model(body.model)
    result = await service.engine.embed(model, body.input, dimensions=body.dimensions, truncate=body.truncate)
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": _base64(vector) if body.encoding_format == "base64" else vector,
        }
        for index, vector in enumerate(result.vectors)
    ]
    return wire.json_response(_pooled(model, result.usage, result.warning) | {"data": data})


@router.post("/rerank")
async def rerank(body: RerankBody, service: Ready) -> Response:
    model, texts = service.model(body.model), body.texts
    ranking = await service.engine.rerank(model, body.query, texts, truncate=body.truncate)
    results = [
        {"index": ranked.index, "relevance_score": ranked.score}
        | ({"document": {"text": texts[ranked.index]}} if body.return_documents else {})
        for ranked in ranking.results[: body.top_n]
    ]
    return wire.json_response(_pooled(model, ranking.usage, ranking.warning) | {"results": results})


def _base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _pooled(model: str, usage: Usage, warning: str | None) -> Json:
    counts = {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.total_tokens}
    return {"object": "list", "model": model, "usage": counts} | warned(warning)


@router.get("/models")
async def list_models(service: Ready) -> Response:
    """The models served, then those in the models folders and those that Corral stored."""
    return wire.json_response({"object": "list", "data": list((await _models(service)).values())})


@router.get("/models/{name:path}")
async def get_model(name: str, service: Ready) -> Response:
    models = await _models(service)
    if name not in models:
        raise ModelNotFoundError(f"No model is named {name!r}; GET /v1/models lists the names.")
    return wire.json_response(models[name])


async def _models(service: Service) -> dict[str, Json]:
    engine = service.engine
    created = dict.fromkeys((file.name for file in engine.loaded), service.started)
    for info in await asyncio.to_thread(engine.catalog.list):
        if not info.problem:
            created.setdefault(info.name, info.modified)
    return {
        name: {"id": name, "object": "model", "created": int(seconds), "owned_by": "corral"}
        for name, seconds in created.items()
    }
