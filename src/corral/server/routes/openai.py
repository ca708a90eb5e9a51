"""The routes of OpenAI's API, under /v1."""

import asyncio

from fastapi import APIRouter, Response

from corral.apis.common.encoding import Json
from corral.apis.openai.convert import count, translate
from corral.apis.openai.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    EmbeddingRequest,
    RerankRequest,
)
from corral.catalog import ModelFile, ModelInfo, names
from corral.core.errors import ModelNotFoundError
from corral.server.serving import Ready, Serving
from corral.server.sse import json_response

router = APIRouter(prefix="/v1")


@router.post("/chat/completions")
async def chat(body: ChatCompletionRequest, serving: Ready) -> Response:
    return await serving.answer(
        body, translate, serving.generations.watch(body.genkey) if body.genkey else None
    )


@router.post("/chat/completions/input_tokens")
async def count_tokens(body: ChatCompletionRequest, serving: Ready) -> Response:
    return await serving.answer(body, count)


@router.post("/completions")
async def complete(body: CompletionRequest, serving: Ready) -> Response:
    # SillyTavern stops this with KoboldCpp's abort, and sends no key.
    return await serving.answer(body, translate, serving.generations.watch(body.genkey))


@router.post("/embeddings")
async def embed(body: EmbeddingRequest, serving: Ready) -> Response:
    return await serving.answer(body, translate)


@router.post("/rerank")
async def rerank(body: RerankRequest, serving: Ready) -> Response:
    return await serving.answer(body, translate)


@router.get("/models")
async def list_models(serving: Ready) -> Response:
    """List the models that are served, then those in the models folders and those that Corral stored."""
    return json_response({"object": "list", "data": list((await _models(serving)).values())})


@router.get("/models/{name:path}")
async def get_model(name: str, serving: Ready) -> Response:
    models = await _models(serving)
    if not (model := models.get(name) or models.get(names.untagged(name))):
        raise ModelNotFoundError(f"No model is named {name!r}; GET /v1/models lists the names.")
    return json_response(model)


async def _models(serving: Serving) -> dict[str, Json]:
    engine = serving.engine
    listed = {info.name: info for info in await asyncio.to_thread(engine.catalog.list) if not info.problem}
    served = await asyncio.to_thread(lambda: engine.resolver.present_files)
    models: dict[str, Json] = {}
    described: list[ModelFile | ModelInfo] = [*served, *listed.values()]
    for model in described:
        info, facts = listed.get(model.name), serving.loaded_facts(model.name)
        # Until a model is loaded, its context is the one that it will ask for.
        wanted = engine.resolver.standing_settings(model).get("context")
        entry = {
            "id": model.name,
            "object": "model",
            "created": int(info.modified if info and model is info else serving.state.started),
            "owned_by": "corral",
            "kind": facts.kind if facts else model.kind,
            "context": facts.context if facts else wanted or (info.trained_context if info else None),
        }
        models.setdefault(model.name, entry)
    return models
