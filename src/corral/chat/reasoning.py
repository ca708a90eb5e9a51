"""How each family of models sets its reasoning apart, and how much of it a request allows."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from corral.config.chat import ChatOptions

# For a template that knows no efforts. Above these there is no limit.
_BUDGET_TOKENS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
# The three efforts that templates have in common.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Phase(Enum):
    """Where a prompt leaves the thinking."""

    BEFORE = auto()
    WITHIN = auto()
    AFTER = auto()


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    answer: str = ""
    """What the answer opens with."""
    silent: tuple[str, ...] = ()
    """Markup around the answer that says nothing. A model that writes any may also go back to thinking."""

    def phase_after(self, prompt: str) -> Phase:
        end = prompt[-200:].rstrip()
        if end.endswith(self.opening):
            return Phase.WITHIN
        return Phase.AFTER if end.endswith(self.answer or self.closing) else Phase.BEFORE


_KNOWN = [
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<mm:think>", "</mm:think>"),
    ReasoningFormat("<ifm|think>", "</ifm|think>"),
    ReasoningFormat("<|channel>thought", "<channel|>", silent=("<channel|>",)),
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
        silent=(
            *(f"<|channel|>{channel}" for channel in ("final", "commentary", "analysis")),
            *(" <|constrain|>json", " <|constrain|>JSON", "<|message|>", "<|end|>", "<|start|>assistant"),
            " to=assistant",
        ),
    ),
    ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer="<|open|>response<|sep|>",
        silent=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
]


def find_reasoning_format(*texts: str) -> ReasoningFormat | None:
    """The kind that the first of the texts to mention one does."""
    return next(
        (kind for text in texts for kind in _KNOWN if kind.opening in text or kind.closing in text), None
    )


def switches(options: ChatOptions) -> dict[str, Any]:
    """The variables by which templates are asked to think, or not to."""
    effort, budget = options.reasoning_effort, options.reasoning_budget
    given = options.chat_template_kwargs
    thinks = given.get("enable_thinking", given.get("thinking"))
    if effort or budget is not None:
        thinks = effort != "none" and budget != 0
    if thinks is None:
        return {}
    effort = effort if thinks else "none"
    asked = {"reasoning_effort": _NEAREST_EFFORT.get(effort, effort)} if effort else {}
    return {"enable_thinking": thinks, "thinking": thinks} | asked


def budget_tokens(options: ChatOptions, *, knows_efforts: bool) -> int | None:
    if switches(options).get("enable_thinking") is False:
        return 0
    if options.reasoning_budget is not None:
        return None if options.reasoning_budget < 0 else options.reasoning_budget
    return None if knows_efforts else _BUDGET_TOKENS.get(options.reasoning_effort or "")
