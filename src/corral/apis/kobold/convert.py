"""A body as the internal request."""

import secrets
from collections.abc import Sequence
from typing import Any

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import image_part
from corral.apis.common.stream import PreparedRequest
from corral.apis.kobold.protocol import CountRequest, DetokenizeRequest, GenerateRequest
from corral.apis.kobold.stream import KoboldWriter
from corral.client import inputs
from corral.client.async_engine import AsyncEngine
from corral.client.results import collect_text, collect_tokens
from corral.core.errors import InvalidRequestError
from corral.core.events import Event
from corral.core.options import Options
from corral.core.options.order import KOBOLD_ORDER
from corral.core.requests import Generate, MultimodalPrompt, Render, Tokenize
from corral.server.kobold.placeholders import ALPACA, PLACEHOLDER, SAMPLES, Markers
from corral.server.state import AppState

DEFAULT_LENGTH = 2048
_DEFAULTS = Options.from_keywords(
    {
        "formulas": "koboldcpp",
        "truncate": True,
        "max_length": DEFAULT_LENGTH,
        "temperature": 0.7,
        "top_k": 100,
        "top_p": 0.9,
        "min_p": 0,
        "rep_pen_range": 320,
        "sampler_order": KOBOLD_ORDER,
        "dry_penalty_last_n": 320,
        "dry_sequence_breakers": [],
        "xtc_threshold": 0.2,
    }
)


async def settled(service: AppState, body: GenerateRequest) -> GenerateRequest:
    """With what only the model can tell: its turn markers, and the length of the images."""
    model = service.model(body.model)
    texts = (body.memory, body.prompt, *body.stop)
    if body.replace_instruct_placeholders and any(map(PLACEHOLDER.search, texts)):
        markers = await _markers(service, model)
        memory, prompt = markers.in_story(body.memory, body.prompt)
        changes = {"prompt": prompt, "stop": markers.in_stops(body.stop)}
        body = body.model_copy(update=changes | ({"memory": memory} if memory else {}))
    if body.images and body.n_keep == 0:
        body = body.model_copy(update={"n_keep": await _length_before_prompt(service.engine, model, body)})
    return body


def translate(model: str, body: GenerateRequest, *, stream: bool) -> PreparedRequest:
    if stream and body.n > 1:
        raise InvalidRequestError("A stream holds one reply. Send n to /api/v1/generate.")
    options = body.given(Options) | {"n": body.n}
    if body.singleline:
        options["stop"] = (*body.stop, "\n")
    request = Generate(
        [MultimodalPrompt([*_images(body), body.prompt])],
        Options.from_keywords(options),
        # Drawn here, so that /api/extra/perf can tell it.
        fallback=_DEFAULTS.model_copy(update={"seed": 1 + secrets.randbelow(2**31 - 1)}),
        tells_tokens=True,
    )
    return KoboldWriter(body).call(request, stream=stream)


def count(_: str, body: CountRequest) -> PreparedRequest:
    def whole(events: Sequence[Event]) -> Json:
        ids = collect_tokens(events)
        return {"value": len(ids), "ids": ids}

    return PreparedRequest(Tokenize(body.prompt, body.special), whole)


def detokenize(_: str, body: DetokenizeRequest) -> PreparedRequest:
    return PreparedRequest(
        inputs.detokenize(body.ids), lambda events: {"result": collect_text(events), "success": True}
    )


async def _markers(service: AppState, model: str) -> Markers:
    if (await service.facts(model)).kind != "chat":
        return ALPACA
    texts = [collect_text(await service.engine.run(model, Render(sample))) for sample in SAMPLES]
    return Markers.shown_by(*texts)


async def _length_before_prompt(engine: AsyncEngine, model: str, body: GenerateRequest) -> int:
    """Images must outlast the start of a long story, as its memory does."""
    return len(
        collect_tokens(await engine.run(model, Tokenize(MultimodalPrompt([body.memory, *_images(body)]))))
    )


def _images(body: GenerateRequest) -> list[str | int | dict[str, Any]]:
    return [part for image in body.images for part in (image_part(image), "\n\n")]
