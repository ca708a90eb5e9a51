"""Converts Kobold's requests to Corral's, and replaces KoboldCpp's placeholders with a model's turn markers."""

import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import image_part
from corral.apis.common.stream import PreparedRequest
from corral.apis.kobold.protocol import CountRequest, DetokenizeRequest, GenerateRequest
from corral.apis.kobold.stream import KoboldWriter
from corral.client import inputs
from corral.client.results import collect_text, collect_tokens
from corral.config.chat import ChatOptions
from corral.config.options import KOBOLD_ORDER, OFF, Options
from corral.core.errors import InvalidRequestError
from corral.core.events import Event
from corral.core.model_info import ModelFacts
from corral.core.requests import Chat, Generate, MultimodalPrompt, Render, Request, Tokenize

DEFAULT_LENGTH = 2048
"""The default limit on a reply's tokens."""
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

_PLACEHOLDER = re.compile(r"\{\{\[(SYSTEM|INPUT|OUTPUT)(_END)?\]\}\}")

_TURN_TEXT, _SYSTEM_TEXT = "Quokka7", "Wombat3"
# Some templates turn reasoning on in the system turn, and its thoughts would then land in a story. So would the
# tools of a model file.
_PLAIN = ChatOptions(reasoning_effort="none", tools=())
_PROBES = (
    Chat([{"role": role, "content": _TURN_TEXT} for role in ("user", "assistant", "user")], _PLAIN),
    Chat([{"role": "system", "content": _SYSTEM_TEXT}, {"role": "user", "content": _TURN_TEXT}], _PLAIN),
)
"""Chats that reveal a template's turn markers. Some templates move the system message, so it is probed apart."""

_FIRST_OF_SEVERAL_TAGS = re.compile(r"\s*<[^<>]+>\s*(?=\S)")


class ServedModels(Protocol):
    """The part of the server's state that `resolve_for_model` needs."""

    def model_name(self, name: str | None) -> str:
        """Return the name of the model that a request means."""

    async def facts(self, model: str) -> ModelFacts:
        """Return a model's facts, after loading it if need be."""

    async def run(self, model: str, request: Request) -> list[Event]:
        """Run a request, and return all its events."""


async def resolve_for_model(models: ServedModels, body: GenerateRequest) -> GenerateRequest:
    """Fill in the parts of a request that depend on the model, before `translate` converts it.

    They are the turn markers, in place of placeholders, and `n_keep`, if there are images to protect from truncation.
    """
    model = models.model_name(body.model)
    texts = (body.memory, body.prompt, *body.stop)
    if body.replace_instruct_placeholders and any(map(_PLACEHOLDER.search, texts)):
        markers = await _turn_markers(models, model)
        memory, prompt = markers.replace_in_prompt(body.memory, body.prompt)
        changes = {"prompt": prompt, "stop": markers.replace_in_stops(body.stop)}
        body = body.model_copy(update=changes | ({"memory": memory} if memory else {}))
    if body.images and body.n_keep == 0:
        body = body.model_copy(update={"n_keep": await _tokens_before_prompt(models, model, body)})
    return body


def translate(model: str, body: GenerateRequest, *, stream: bool) -> PreparedRequest:
    """Convert a request to generate. In this API the route, not the body, decides whether to stream."""
    if stream and body.n > 1:
        raise InvalidRequestError("A stream holds one reply. Send n to /api/v1/generate.")
    options = body.keywords() | ({"n": 1} if stream else {})
    seed = 1 + secrets.randbelow(2**31 - 1)  # It is drawn here, so that /api/extra/perf can report it.
    if options.get("seed") is OFF:
        options["seed"] = seed
    if body.singleline:
        options["stop"] = (*body.stop, "\n")
    request = Generate(
        [MultimodalPrompt([*_image_parts(body), body.prompt])],
        Options.from_keywords(options),
        fallback=_DEFAULTS.model_copy(update={"seed": seed}),
        return_token_ids=True,
    )
    return KoboldWriter(body).prepare(request, stream=stream)


def count(_: str, body: CountRequest) -> PreparedRequest:
    """Convert a request to count a prompt's tokens."""

    def whole(events: Sequence[Event]) -> Json:
        ids = collect_tokens(events)
        return {"value": len(ids), "ids": ids}

    return PreparedRequest(Tokenize(body.prompt, add_special=body.special), whole)


def detokenize(_: str, body: DetokenizeRequest) -> PreparedRequest:
    """Convert a request to decode token ids."""
    return PreparedRequest(
        inputs.detokenize(body.ids), lambda events: {"result": collect_text(events), "success": True}
    )


@dataclass(frozen=True)
class TurnMarkers:
    """The text that a chat template puts around each turn, which placeholders such as `{{[INPUT]}}` stand for."""

    starts: dict[str, str]
    """The text that opens a turn, by the placeholder's name: SYSTEM, INPUT or OUTPUT."""
    ends: dict[str, str]
    """The text that closes a turn, by the same names."""
    reply: str
    """The text that opens the turn which the model is to write. It may differ from the one in the history."""

    @classmethod
    def from_probes(cls, turns: str, with_system: str) -> "TurnMarkers":
        """Derive the markers from the rendered `_PROBES`.

        The text between two turns is split into an end and a start. Wherever the split falls, they add up to that
        text again.
        """
        if turns.count(_TURN_TEXT) != len(_PROBES[0].messages):
            raise InvalidRequestError(
                "This model's chat template does not show what {{[INPUT]}} and the like stand for. "
                "Choose its instruct format in the client."
            )
        opening, after_input, after_output, before_reply = turns.split(_TURN_TEXT)
        input_end = _end_marker_in(after_input)
        if input_end != _end_marker_in(before_reply):
            input_end = ""
        opens_alike = opening and after_output.endswith(opening)
        input_start = opening if opens_alike else after_output.removeprefix(_end_marker_in(after_output))
        output_end = after_output.removesuffix(input_start)
        system = re.match(
            f"(.*?){_SYSTEM_TEXT}(.*?){re.escape(input_start)}{_TURN_TEXT}", with_system, re.DOTALL
        )
        system_start, system_end = system.groups() if system else (input_start, input_end)
        return cls(
            {"SYSTEM": system_start, "INPUT": input_start, "OUTPUT": after_input.removeprefix(input_end)},
            {"SYSTEM": system_end, "INPUT": input_end, "OUTPUT": output_end},
            before_reply.removeprefix(input_end),
        )

    def replace_in_prompt(self, memory: str, prompt: str) -> tuple[str, str]:
        """Replace the placeholders in the memory and the prompt. An open turn is closed where the next one starts."""
        remaining = len(_PLACEHOLDER.findall(memory)) + len(_PLACEHOLDER.findall(prompt))
        unclosed = ""  # The end marker of the turn that is open.

        def marker(found: re.Match[str]) -> str:
            nonlocal remaining, unclosed
            role, is_end = found.groups()
            remaining -= 1
            if is_end:
                unclosed = ""
                return self.ends[role]
            closing, unclosed = unclosed, self.ends[role]
            return closing + (self.reply if role == "OUTPUT" and not remaining else self.starts[role])

        return _PLACEHOLDER.sub(marker, memory), _PLACEHOLDER.sub(marker, prompt)

    def replace_in_stops(self, stops: Iterable[str]) -> tuple[str, ...]:
        """Replace the placeholders in stop strings, and drop any string that becomes empty."""

        def marker(found: re.Match[str]) -> str:
            return (self.ends if found[2] else self.starts)[found[1]].strip()

        return tuple(filter(None, (_PLACEHOLDER.sub(marker, stop) for stop in stops)))


def _end_marker_in(between_turns: str) -> str:
    """Return the first tag of the text between two turns, if more text follows it, as the first turn's end."""
    found = _FIRST_OF_SEVERAL_TAGS.match(between_turns)
    return found[0] if found else ""


ALPACA = TurnMarkers(
    {"SYSTEM": "\n### Instruction:\n", "INPUT": "\n### Instruction:\n", "OUTPUT": "\n### Response:\n"},
    {"SYSTEM": "", "INPUT": "", "OUTPUT": ""},
    "\n### Response:\n",
)
"""The markers that KoboldCpp uses for a model without a chat template."""


async def _turn_markers(models: ServedModels, model: str) -> TurnMarkers:
    if (await models.facts(model)).kind != "chat":
        return ALPACA
    texts = [collect_text(await models.run(model, Render(probe))) for probe in _PROBES]
    return TurnMarkers.from_probes(*texts)


async def _tokens_before_prompt(models: ServedModels, model: str, body: GenerateRequest) -> int:
    """Count the tokens of the memory and the images, which must survive when a long prompt loses its start."""
    request = Tokenize(MultimodalPrompt([body.memory, *_image_parts(body)]))
    return len(collect_tokens(await models.run(model, request)))


def _image_parts(body: GenerateRequest) -> list[str | int | dict[str, Any]]:
    return [part for image in body.images for part in (image_part(image), "\n\n")]
