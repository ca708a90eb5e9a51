"""llama-server's routes. Those that it shares with OpenAI and Anthropic are theirs."""

from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from msgspec.structs import replace
from pydantic import ValidationError

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import ApiRequest
from corral.apis.llamaserver import convert
from corral.apis.llamaserver.protocol import (
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    InfillRequest,
    NativeRequest,
    RerankRequest,
    TokenizeRequest,
    defaults_of,
    settings,
)
from corral.apis.openai import protocol as openai_bodies
from corral.config.base import explain
from corral.config.options import AdapterScale
from corral.core.errors import InvalidRequestError
from corral.core.events import Delta, Done, Event
from corral.core.requests import Generate
from corral.server.abort import Start, Tally, Watch
from corral.server.errors import not_offered
from corral.server.middleware import Admin
from corral.server.routes import openai
from corral.server.sse import json_response
from corral.server.state import AppState, Ready

# MERGED: `n_indent` and `t_max_predict_ms`, with which an editor keeps a suggestion short.


class Lines:
    """Finds where one reply ends. However its text is cut into pieces, that is the same place."""

    def __init__(self, least_indent: int) -> None:
        self._least_indent = least_indent
        self._indent: int | None = None
        """Of the latest line, for as long as it has nothing else."""

    def end_in(self, text: str, *, is_late: bool) -> int | None:
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._least_indent:
                return at
            elif character == "\n" and is_late:
                return at + 1
            else:
                self._indent = 0 if character == "\n" else None
        return None


def watch(body: NativeRequest) -> Watch | None:
    return partial(_limited, body) if body.n_indent or body.t_max_predict_ms > 0 else None


async def _limited(body: NativeRequest, start: Start, request: Generate) -> AsyncGenerator[Event]:
    tally, is_cut = Tally(request), False
    lines: defaultdict[int, Lines] = defaultdict(partial(Lines, body.n_indent))
    async with aclosing(start(request, None)) as events:
        async for event in events:
            if isinstance(event, Delta):
                if event.index not in tally.unfinished:
                    continue
                is_late = 0 < body.t_max_predict_ms < 1000 * tally.reply_seconds
                if (end := lines[event.index].end_in(event.text, is_late=is_late)) is not None:
                    is_cut |= not event.finish_reason
                    event = tally.cut(replace(event, text=event.text[:end]))
            tally.add(event)
            yield event
            if isinstance(event, Done):
                return
            if is_cut and not tally.unfinished:
                break
    for event in tally.ending():
        yield event


router = APIRouter()

Kind = TypeVar("Kind", bound=ApiRequest)


@router.post("/completion")
async def complete(body: CompletionRequest, service: Ready) -> Response:
    return await _generate(body, service)


@router.post("/infill")
async def infill(body: InfillRequest, service: Ready) -> Response:
    if not (await service.facts(service.model(body.model))).infills:
        raise InvalidRequestError("This model has no tokens for filling in the middle. Choose a code model.")
    return await _generate(body, service)


async def _generate(body: CompletionRequest | InfillRequest, service: AppState) -> Response:
    defaults = defaults_of(await service.engine.find(service.model(body.model)))
    translate = partial(convert.generate, defaults=defaults)
    return await service.answer(body, translate, watch(body))


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, service: Ready) -> Response:
    return await service.answer(body, convert.tokenize)


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, service: Ready) -> Response:
    return await service.answer(body, convert.detokenize)


@router.post("/apply-template")
async def apply_template(body: openai_bodies.ChatCompletionRequest, service: Ready) -> Response:
    return await service.answer(body, convert.apply_template)


@router.post("/embedding")
async def embed(body: EmbeddingRequest, service: Ready) -> Response:
    return await service.answer(body, convert.embed)


@router.post("/rerank")
@router.post("/reranking")
@router.post("/v1/reranking")
async def rerank(body: RerankRequest, service: Ready) -> Response:
    return await service.answer(body, convert.rerank)


@router.post("/completions")
async def complete_either(body: dict[str, Any], service: Ready, request: Request) -> Response:
    """/v1/completions if the body names a model, as in LocalAI, and otherwise /completion."""
    if body.get("model"):
        request.state.errors_as = "/v1/completions"
        return await openai.complete(_checked(openai_bodies.CompletionRequest, body), service)
    return await complete(_checked(CompletionRequest, body), service)


@router.post("/embeddings")
async def embed_either(body: dict[str, Any], service: Ready, request: Request) -> Response:
    """/v1/embeddings if the body names a model, as in LocalAI, and otherwise /embedding."""
    if body.get("model"):
        request.state.errors_as = "/v1/embeddings"
        return await openai.embed(_checked(openai_bodies.EmbeddingRequest, body), service)
    return await embed(_checked(EmbeddingRequest, body), service)


@router.get("/props")
async def properties(service: Ready, model: str | None = None) -> Response:
    name = service.model(model)
    facts, file = await service.facts(name), await service.engine.find(name)
    return json_response(
        {
            "default_generation_settings": {"n_ctx": facts.context, "params": settings(defaults_of(file))},
            "n_ctx": facts.context,  # Where KoboldCpp has it.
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
            "is_sleeping": False,
        }
    )


@router.get("/lora-adapters")
async def list_adapters(service: Ready, model: str | None = None) -> list[Json]:
    name = service.model(model)
    file = await service.engine.find(name)
    chosen = {adapter.id: adapter.scale for adapter in service.adapters.get(file.name, ())}
    return [
        {"id": index, "path": adapter.path, "scale": chosen.get(index, adapter.scale)}
        for index, adapter in enumerate((await service.facts(name)).adapters)
    ]


@router.post("/lora-adapters", dependencies=[Admin])
async def scale_adapters(body: list[AdapterScale], service: Ready, model: str | None = None) -> Json:
    """For every later request to the model that gives no `lora`. An adapter that is left out gets 0."""
    name, scales = service.model(model), {adapter.id: adapter.scale for adapter in body}
    count = len((await service.facts(name)).adapters)
    if scales and max(scales) >= count:
        raise InvalidRequestError(f"There is no adapter {max(scales)}; GET /lora-adapters lists them.")
    file = await service.engine.find(name)
    service.adapters[file.name] = tuple(
        AdapterScale(id=index, scale=scales.get(index, 0)) for index in range(count)
    )
    return {"success": True}


_NO_SLOTS = "Corral has no slots, and saves prompts by itself. GET /corral/models shows the load."
_NO_PROPERTIES = "Corral has no properties to change. POST /corral/load changes a model's settings."
not_offered(router, "GET POST", "/slots{rest:path}", _NO_SLOTS)
not_offered(router, "POST", "/props", _NO_PROPERTIES)


def _checked(kind: type[Kind], body: dict[str, Any]) -> Kind:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        raise InvalidRequestError(explain(error.errors())) from None
