"""Ollama's routes, under /api."""

from asyncio import to_thread
from functools import partial
from importlib.metadata import version

from fastapi import APIRouter, Response

from corral.apis.common import encoding
from corral.apis.common.stream import warned
from corral.apis.ollama import convert, manage, models
from corral.apis.ollama.manage import CopyRequest, CreateRequest, NameRequest, ProgressRequest
from corral.apis.ollama.protocol import (
    ChatRequest,
    EmbeddingsRequest,
    EmbedRequest,
    GenerateRequest,
    ModelRequest,
    is_bare,
)
from corral.apis.ollama.stream import ChatWriter, GenerateWriter
from corral.server.errors import not_offered
from corral.server.serving import Admin, Ready, Serving
from corral.server.sse import event_stream, json_response

router = APIRouter(prefix="/api")

# Clients turn features on by Ollama's version, so this is the one whose API is spoken here.
_OLLAMA_VERSION = "0.14.0"


@router.post("/generate")
async def generate(body: GenerateRequest, serving: Ready) -> Response:
    model = serving.model_name(body.model)
    if not (body.prompt or body.suffix):
        return json_response(GenerateWriter(model, body).empty(await _load_or_unload(serving, body)))
    if body.template and not (body.suffix or body.raw or is_bare(body.template)):
        serving.caller.require_admin("A template, which is a program that the model's process runs,")
    file = await serving.find(model)
    facts = partial(serving.loaded_facts, file.name)
    return await serving.answer(body, partial(convert.generate, file.kind, facts))


@router.post("/chat")
async def chat(body: ChatRequest, serving: Ready) -> Response:
    model = serving.model_name(body.model)
    if not body.messages:
        return json_response(ChatWriter(model, body).empty(await _load_or_unload(serving, body)))
    file = await serving.find(model)
    return await serving.answer(body, partial(convert.chat, partial(serving.loaded_facts, file.name)))


@router.post("/embed")
async def embed(body: EmbedRequest, serving: Ready) -> Response:
    if body.input:
        return await serving.answer(body, convert.embed)
    await _load_or_unload(serving, body)
    return json_response({"model": serving.model_name(body.model), "embeddings": []})


@router.post("/embeddings")
async def embed_unnormalized(body: EmbeddingsRequest, serving: Ready) -> Response:
    if body.prompt:
        return await serving.answer(body, convert.embed_unnormalized)
    await _load_or_unload(serving, body)
    return json_response({"embedding": []})


@router.get("/version")
@router.head("/version", include_in_schema=False)
async def get_version() -> Response:
    return json_response({"version": _OLLAMA_VERSION, "corral": version("corral")})


@router.get("/tags")
@router.head("/tags", include_in_schema=False)
async def tags(serving: Ready) -> Response:
    return json_response({"models": await to_thread(models.tags, serving.engine)})


@router.get("/ps")
async def running(serving: Ready) -> Response:
    return json_response({"models": await to_thread(list, models.running(serving.engine))})


@router.post("/show")
async def show(body: NameRequest, serving: Ready) -> Response:
    return json_response(await to_thread(models.show, serving.engine, body.model))


@router.post("/pull", dependencies=[Admin])
async def pull(body: ProgressRequest, serving: Ready) -> Response:
    lines = manage.progress(serving.engine, await manage.wanted(serving.engine, body.model))
    if body.stream:
        return event_stream(manage.framed(lines), encoding.LINES)
    return json_response([line async for line in lines][-1])


@router.post("/create", dependencies=[Admin])
async def create(body: CreateRequest, serving: Ready) -> Response:
    """Give a listed model's weights a new name, with other parameters, a system prompt or a template."""
    await to_thread(manage.create, serving.engine, body)
    success = {"status": "success"} | warned("The license was not kept." if body.license else None)
    return Response(encoding.line(success), media_type=encoding.LINES if body.stream else "application/json")


@router.post("/copy", dependencies=[Admin])
async def copy(body: CopyRequest, serving: Ready) -> Response:
    plain = CreateRequest.model_validate({"model": body.destination, "from": body.source})
    await to_thread(manage.create, serving.engine, plain)
    return Response()


@router.delete("/delete", dependencies=[Admin])
async def delete(body: NameRequest, serving: Ready) -> Response:
    """Delete a model that Corral pulled or created."""
    info = await to_thread(manage.deletable, serving.engine, body.model)
    await serving.remove(info.name)
    return Response()


_NO_UPLOADS = "Corral takes no uploads. Put the GGUF file in a folder given to --models-dir."
_NO_REGISTRY = "Corral pushes to no registry. `corral show` names the model's file, to upload yourself."
not_offered(router, "HEAD POST", "/blobs/{digest}", _NO_UPLOADS)
not_offered(router, "POST", "/push", _NO_REGISTRY)


async def _load_or_unload(serving: Serving, body: ModelRequest) -> str:
    """Load or unload the model, which is what an empty request means to Ollama. Return which it was."""
    engine, model = serving.engine, serving.model_name(body.model)
    if body.keep_alive == 0:
        await serving.unload((await to_thread(models.named, engine, model)).name)
        return "unload"
    await serving.load(model, keep_alive=body.keep_alive)
    return "load"
