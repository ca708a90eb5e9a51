"""KoboldCpp's placeholders, such as `{{[INPUT]}}`, and the turn markers of a model that they stand for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from corral.core.errors import InvalidRequestError
from corral.core.requests import Chat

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
