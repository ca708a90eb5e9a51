"""llama-server's own routes. Those that it shares with OpenAI and Anthropic are in their modules."""

from functools import partial
from importlib.metadata import version
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import FailFast, ValidationError

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import ApiRequest
from corral.apis.llamaserver import convert
from corral.apis.llamaserver.protocol import (
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    InfillRequest,
    RerankRequest,
    TokenizeRequest,
    defaults_of,
    settings,
)
from corral.apis.openai import protocol as openai_protocol
from corral.config.base import explain
from corral.config.options import AdapterScale
from corral.core.errors import InvalidRequestError
from corral.server.abort import line_limits
from corral.server.errors import not_offered
from corral.server.large_bodies import LARGE_BYTES
from corral.server.routes import openai
from corral.server.serving import Admin, Ready, Serving
from corral.server.sse import json_response

router = APIRouter()

Kind = TypeVar("Kind", bound=ApiRequest)


@router.post("/completion")
async def complete(body: CompletionRequest, serving: Ready) -> Response:
    return await _generate(body, serving)


@router.post("/infill")
async def infill(body: InfillRequest, serving: Ready) -> Response:
    if not (await serving.facts(serving.model_name(body.model))).infills:
        raise InvalidRequestError("This model has no tokens for filling in the middle. Choose a code model.")
    return await _generate(body, serving)


async def _generate(body: CompletionRequest | InfillRequest, serving: Serving) -> Response:
    defaults = defaults_of(await serving.find(serving.model_name(body.model)))
    translate = partial(convert.generate, defaults=defaults)
    return await serving.answer(body, translate, line_limits(body.n_indent, body.t_max_predict_ms))


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, serving: Ready) -> Response:
    return await serving.answer(body, convert.tokenize)


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, serving: Ready) -> Response:
    return await serving.answer(body, convert.detokenize)


@router.post("/apply-template")
async def apply_template(body: openai_protocol.ChatCompletionRequest, serving: Ready) -> Response:
    return await serving.answer(body, convert.apply_template)


@router.post("/embedding")
async def embed(body: EmbeddingRequest, serving: Ready) -> Response:
    return await serving.answer(body, convert.embed)


@router.post("/rerank")
@router.post("/reranking")
@router.post("/v1/reranking")
async def rerank(body: RerankRequest, serving: Ready) -> Response:
    return await serving.answer(body, convert.rerank)


@router.post("/completions")
async def complete_either(body: dict[str, Any], serving: Ready, request: Request) -> Response:
    """Act as /v1/completions if the body names a model, as in LocalAI, and otherwise as /completion."""
    if body.get("model"):
        request.state.errors_as = "/v1/completions"
        return await openai.complete(
            await _checked(openai_protocol.CompletionRequest, body, serving, request), serving
        )
    return await complete(await _checked(CompletionRequest, body, serving, request), serving)


@router.post("/embeddings")
async def embed_either(body: dict[str, Any], serving: Ready, request: Request) -> Response:
    """Act as /v1/embeddings if the body names a model, as in LocalAI, and otherwise as /embedding."""
    if body.get("model"):
        request.state.errors_as = "/v1/embeddings"
        return await openai.embed(
            await _checked(openai_protocol.EmbeddingRequest, body, serving, request), serving
        )
    return await embed(await _checked(EmbeddingRequest, body, serving, request), serving)


@router.get("/props")
async def properties(serving: Ready, model: str | None = None) -> Response:
    """Describe a model. That loads it only the first time, since clients keep asking."""
    name, engine = serving.model_name(model), serving.engine
    resolved = await serving.resolve(name)
    file = resolved.file
    key, facts = serving.state.described.get(file.name, ("", None))
    is_sleeping = key == resolved.model.key and not engine.transport.is_loaded(resolved)
    if not (facts and is_sleeping):
        facts = await serving.facts(name)
        serving.state.described[file.name] = resolved.model.key, facts
    return json_response(
        {
            "default_generation_settings": {"n_ctx": facts.context, "params": settings(defaults_of(file))},
            "n_ctx": facts.context,  # KoboldCpp has it here.
            "total_slots": facts.parallel,
            "model_alias": name,
            "model_path": str(file.path),
            "modalities": {"vision": facts.sees, "video": False, "audio": False},
            "media_marker": convert.MEDIA_MARKER,
            "chat_template": facts.chat_template,
            "bos_token": facts.bos,
            "eos_token": facts.eos,
            "build_info": f"corral-{version('corral')}",
            "endpoint_slots": False,
            "endpoint_props": False,
            "is_sleeping": is_sleeping,
        }
    )


@router.get("/lora-adapters")
async def list_adapters(serving: Ready, model: str | None = None) -> list[Json]:
    name = serving.model_name(model)
    file = await serving.find(name)
    chosen = {adapter.id: adapter.scale for adapter in serving.state.adapters.get(file.name, ())}
    return [
        {"id": index, "path": adapter.path, "scale": chosen.get(index, adapter.scale)}
        for index, adapter in enumerate((await serving.facts(name)).adapters)
    ]


@router.post("/lora-adapters", dependencies=[Admin])
async def scale_adapters(
    body: Annotated[list[AdapterScale], FailFast()], serving: Ready, model: str | None = None
) -> Json:
    """Set the LoRA scales for every later request to the model that gives no `lora`. An adapter left out gets 0."""
    name, scales = serving.model_name(model), {adapter.id: adapter.scale for adapter in body}
    count = len((await serving.facts(name)).adapters)
    if scales and max(scales) >= count:
        raise InvalidRequestError(f"There is no adapter {max(scales)}; GET /lora-adapters lists them.")
    file = await serving.find(name)
    serving.state.adapters[file.name] = tuple(
        AdapterScale(id=index, scale=scales.get(index, 0)) for index in range(count)
    )
    return {"success": True}


_NO_SLOTS = "Corral has no slots, and saves prompts by itself. GET /corral/models shows the load."
_NO_PROPERTIES = "Corral has no properties to change. POST /corral/load changes a model's settings."
not_offered(router, "GET POST", "/slots{rest:path}", _NO_SLOTS)
not_offered(router, "POST", "/props", _NO_PROPERTIES)


async def _checked(kind: type[Kind], body: dict[str, Any], serving: Serving, request: Request) -> Kind:
    validate = partial(kind.model_validate, body)
    is_large = request.scope["trace"].body_bytes >= LARGE_BYTES
    try:
        return await serving.state.aside(serving.caller.tenant, validate) if is_large else validate()
    except ValidationError as error:
        raise InvalidRequestError(explain(error.errors())) from None
