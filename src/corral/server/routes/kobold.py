"""KoboldCpp's routes, under /api/v1 and /api/extra."""

import json
import re
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Response
from fastapi.routing import APIRoute

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import GenkeyRequest
from corral.apis.kobold import convert
from corral.apis.kobold import stream as kobold_stream
from corral.apis.kobold.protocol import (
    MODEL_PREFIX,
    CountRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    GenerateRequest,
)
from corral.apis.openai import convert as openai
from corral.core.events import Delta, Done
from corral.server.abort import AbortRegistry, Generation
from corral.server.errors import not_offered
from corral.server.serving import Ready, Serving
from corral.server.sse import json_response

# KoboldCpp's codes for the reason why a generation stopped.
_NONE, _LENGTH, _END_TOKEN, _STOP_STRING = -1, 0, 1, 2

# Clients turn features on by these versions. The last that KoboldAI Lite waits for is adaptive-p, in 1.104.
_KOBOLDAI_VERSION, _KOBOLDCPP_VERSION = "1.2.5", "1.104"
_LACKING = ("txt2img", "audio", "transcribe", "tts", "multiplayer", "websearch", "savedata", "jinja", "mcp")

_NO_KEY = GenkeyRequest()
_CONSTANTS: dict[str, object] = {
    "/api/v1/info/version": {"result": _KOBOLDAI_VERSION},
    "/api/v1/config/soft_prompt": {"value": ""},
    "/api/v1/config/soft_prompts_list": {"values": []},
    "/api/extra/preloadstory": {},
    "/sdapi/v1/sd-models": [],
}
_NOT_OFFERED = {
    "/sdapi/v1/{rest:path}": "Corral does not make or caption images.",
    "/api/extra/transcribe": "Corral transcribes speech only at /v1/audio/transcriptions.",
    "/api/extra/tts": "Corral makes speech only at /v1/audio/speech.",
    "/api/extra/websearch": "Corral does not search the web.",
    "/api/extra/multiplayer/{rest:path}": "Corral has no shared stories.",
    "/api/extra/data/{rest:path}": "Corral stores no stories; save them in the client.",
    "/api/extra/shutdown": "Corral cannot be shut down over HTTP; POST /corral/unload frees a model.",
    "/api/admin/{rest:path}": "Corral has no admin routes; POST /corral/load loads a model.",
    "/api/v1/model": "Corral does not change its default model over HTTP; see --default-model.",
    "/api/v1/config/{rest:path}": "Corral keeps no settings for clients; send them with each request.",
    "/api/v1/story{rest:path}": "Corral keeps no story; send it as the prompt.",
    "/api/v1/world_info{rest:path}": "Corral keeps no world info; send it in memory or the prompt.",
}


def _performance(registry: AbortRegistry) -> Json:
    """Describe a tenant's latest generation, for /api/extra/perf."""
    generation = next(
        (generation for generation in reversed(registry.finished) if generation.done), Generation("", None)
    )
    done = generation.done or Done()
    usage, timings = done.usage, done.timings
    return {
        **_speed("process", usage.prompt_tokens - usage.cached_tokens, timings.prompt_seconds),
        **_speed("eval", usage.completion_tokens, timings.reply_seconds),
        "last_input_count": usage.prompt_tokens,
        "last_token_count": usage.completion_tokens,
        "last_draft_success": usage.accepted_tokens,
        "last_draft_failed": usage.drafted_tokens - usage.accepted_tokens,
        "last_seed": -1 if generation.seed is None else generation.seed,
        "stop_reason": _stop_reason(generation.last),
        "total_gens": registry.total,
        "queue": max(len(registry.running) - 1, 0),
        "idle": int(not registry.running),
    }


def _speed(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"last_{name}": 1000 * seconds / tokens if tokens else 0,
        f"last_{name}_time": seconds,
        f"last_{name}_speed": tokens / seconds if seconds else 0,
    }


def _stop_reason(last: Delta | None) -> int:
    if not last:
        return _NONE
    if last.finish_reason == "length":
        return _LENGTH
    return _STOP_STRING if last.stop else _END_TOKEN


class _AnySpelling(APIRoute):
    """A route that also matches with a slash at its end, and with /api/latest in place of /api/v1."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        exact = self.path_regex.pattern.removesuffix(r"\Z")
        self.path_regex = re.compile(exact.replace("/api/v1/", "/api/(?:v1|latest)/") + r"/?\Z")


router = APIRouter(route_class=_AnySpelling)


@router.post("/api/v1/generate")
async def generate(body: GenerateRequest, serving: Ready) -> Response:
    return await _generate(body, serving, stream=False)


@router.post("/api/extra/generate/stream")
async def stream(body: GenerateRequest, serving: Ready) -> Response:
    return await _generate(body, serving, stream=True)


async def _generate(body: GenerateRequest, serving: Serving, *, stream: bool) -> Response:
    translate = partial(convert.translate, stream=stream)
    watch = serving.generations.watch(body.genkey)
    return await serving.answer(await convert.resolve_for_model(serving, body), translate, watch)


@router.get("/api/extra/generate/check")
@router.post("/api/extra/generate/check")
async def check(serving: Ready, body: GenkeyRequest = _NO_KEY) -> Response:
    """Give the text so far of the request with this `genkey`."""
    generation = serving.generations.find(body.genkey)
    return json_response({"results": [{"text": "".join(generation.texts) if generation else ""}]})


@router.post("/api/extra/abort")
async def abort(serving: Ready, body: GenkeyRequest = _NO_KEY) -> Json:
    """Abort the request with this `genkey`, which then answers with the text that it has."""
    outcome = "true" if serving.generations.abort(body.genkey) else "false"
    return {"success": outcome, "done": outcome}


@router.get("/api/extra/last_logprobs")
@router.post("/api/extra/last_logprobs")
async def last_logprobs(serving: Ready, body: GenkeyRequest = _NO_KEY) -> Response:
    """Give the log-probabilities of the request with this `genkey`, if it asked for `logprobs`."""
    generation = serving.generations.find(body.genkey)
    return json_response({"logprobs": kobold_stream.logprobs(generation.logprobs) if generation else None})


@router.get("/api/extra/perf")
async def performance(serving: Ready) -> Json:
    return _performance(serving.generations) | {"uptime": time.time() - serving.state.started}


@router.post("/api/extra/tokencount")
@router.post("/api/extra/tokenize")
async def count_tokens(body: CountRequest, serving: Ready) -> Response:
    return await serving.answer(body, convert.count)


@router.post("/api/extra/detokenize")
async def detokenize(body: DetokenizeRequest, serving: Ready) -> Response:
    return await serving.answer(body, convert.detokenize)


@router.post("/api/extra/json_to_grammar")
async def json_to_grammar(body: dict[str, Any]) -> Json:
    """Give a value for `grammar`. That takes a JSON schema as it is, so the result is the schema, and not GBNF."""
    return {"result": json.dumps(body.get("schema") or body), "success": True}


@router.post("/api/extra/embeddings")
async def embed(body: EmbeddingRequest, serving: Ready) -> Response:
    """Embed texts. KoboldCpp has a separate model for this, so an embedding model comes before the default one."""
    named = body.model_copy(update={"model": body.model or _embedder(serving)})
    return await serving.answer(named, openai.translate)


@router.get("/api/v1/model")
async def model(serving: Ready) -> Json:
    return {"result": MODEL_PREFIX + serving.model_name(None)}


@router.get("/api/extra/version")
async def version(serving: Ready) -> Json:
    facts = await serving.facts(serving.model_name(None))
    return dict.fromkeys(_LACKING, False) | {
        "result": "KoboldCpp",
        "version": _KOBOLDCPP_VERSION,
        "protected": bool(serving.caller.name),
        "admin": 0,
        "llm": facts.kind in ("chat", "completion"),
        "vision": facts.sees,
        "guidance": True,
        "embeddings": _embedder(serving) is not None,
    }


@router.get("/api/v1/config/max_context_length")
@router.get("/api/extra/true_max_context_length")
async def max_context_length(serving: Ready) -> Json:
    return {"value": (await serving.facts(serving.model_name(None))).context}


@router.get("/api/v1/config/max_length")
async def max_length(serving: Ready) -> Json:
    return {"value": min(convert.DEFAULT_LENGTH, (await serving.facts(serving.model_name(None))).context)}


def _embedder(serving: Serving) -> str | None:
    names = [file.name for file in serving.engine.loaded if file.kind == "embedding"]
    default = serving.engine.default_model
    return default if default in names else next(iter(names), None)


def _constant(answer: object) -> Callable[[], Awaitable[Response]]:
    async def constant() -> Response:
        return json_response(answer)

    return constant


for _path, _answer in _CONSTANTS.items():
    router.get(_path)(_constant(_answer))


for _path, _reason in _NOT_OFFERED.items():
    not_offered(router, "GET POST PUT DELETE", _path, _reason)
