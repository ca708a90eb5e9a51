"""A body as the internal request."""

import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import image_part
from corral.apis.common.stream import PreparedRequest
from corral.apis.kobold.protocol import CountRequest, DetokenizeRequest, GenerateRequest
from corral.apis.kobold.stream import KoboldWriter
from corral.client import inputs
from corral.client.async_engine import AsyncEngine
from corral.client.results import collect_text, collect_tokens
from corral.config.options import KOBOLD_ORDER, Options
from corral.core.errors import InvalidRequestError
from corral.core.events import Event
from corral.core.requests import Chat, Generate, MultimodalPrompt, Render, Tokenize
from corral.server.state import AppState

# MERGED: KoboldCpp's placeholders, such as `{{[INPUT]}}`, and the turn markers of a model that they stand for.


PLACEHOLDER = re.compile(r"\{\{\[(SYSTEM|INPUT|OUTPUT)(_END)?\]\}\}")

_TURN, _RULES = "Quokka7", "Wombat3"
SAMPLES = (
    Chat([{"role": role, "content": _TURN} for role in ("user", "assistant", "user")]),
    Chat([{"role": "system", "content": _RULES}, {"role": "user", "content": _TURN}]),
)
"""What a template writes around these messages is its markers. Some move the system's, so it has a sample apart."""

_FIRST_OF_SEVERAL_TAGS = re.compile(r"\s*<[^<>]+>\s*(?=\S)")


@dataclass(frozen=True)
class Markers:
    """`starts` and `ends` go by the placeholder's name."""

    starts: dict[str, str]
    ends: dict[str, str]
    reply: str
    """Opens the turn that the model is to write, which may differ from one in the history."""

    @classmethod
    def shown_by(cls, turns: str, with_system: str) -> "Markers":
        """From the texts of `SAMPLES`. However a joint is split, its end and its start add up to it again."""
        if turns.count(_TURN) != len(SAMPLES[0].messages):
            raise InvalidRequestError(
                "This model's chat template does not show what {{[INPUT]}} and the like stand for. "
                "Choose its instruct format in the client."
            )
        opening, after_input, after_output, before_reply = turns.split(_TURN)
        input_end = _end_in(after_input) if _end_in(after_input) == _end_in(before_reply) else ""
        opens_alike = opening and after_output.endswith(opening)
        input_start = opening if opens_alike else after_output.removeprefix(_end_in(after_output))
        output_end = after_output.removesuffix(input_start)
        system = re.match(f"(.*?){_RULES}(.*?){re.escape(input_start)}{_TURN}", with_system, re.DOTALL)
        system_start, system_end = system.groups() if system else (input_start, input_end)
        return cls(
            {"SYSTEM": system_start, "INPUT": input_start, "OUTPUT": after_input.removeprefix(input_end)},
            {"SYSTEM": system_end, "INPUT": input_end, "OUTPUT": output_end},
            before_reply.removeprefix(input_end),
        )

    def in_story(self, memory: str, prompt: str) -> tuple[str, str]:
        """A turn that is still open ends where the next one starts."""
        left, unclosed = len(PLACEHOLDER.findall(memory)) + len(PLACEHOLDER.findall(prompt)), ""

        def marker(found: re.Match[str]) -> str:
            nonlocal left, unclosed
            (role, is_end), left = found.groups(), left - 1
            closing, unclosed = unclosed, "" if is_end else self.ends[role]
            if is_end:
                return self.ends[role]
            return closing + (self.reply if role == "OUTPUT" and not left else self.starts[role])

        return PLACEHOLDER.sub(marker, memory), PLACEHOLDER.sub(marker, prompt)

    def in_stops(self, stops: Iterable[str]) -> tuple[str, ...]:
        def marker(found: re.Match[str]) -> str:
            return (self.ends if found[2] else self.starts)[found[1]].strip()

        return tuple(filter(None, (PLACEHOLDER.sub(marker, stop) for stop in stops)))


def _end_in(joint: str) -> str:
    found = _FIRST_OF_SEVERAL_TAGS.match(joint)
    return found[0] if found else ""


ALPACA = Markers(
    {"SYSTEM": "\n### Instruction:\n", "INPUT": "\n### Instruction:\n", "OUTPUT": "\n### Response:\n"},
    {"SYSTEM": "", "INPUT": "", "OUTPUT": ""},
    "\n### Response:\n",
)
"""KoboldCpp's choice for a model without a template."""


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
        return_token_ids=True,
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
