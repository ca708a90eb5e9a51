"""The tags that each model family puts around its reasoning, and how a request turns reasoning on or limits it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from corral.config.chat import ChatOptions

# The token budget for each effort, where the template has no `reasoning_effort`. Higher efforts have no limit.
_BUDGET_BY_EFFORT = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
# Templates have only low, medium and high in common, so the other efforts map to the nearest of these.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class ReasoningPhase(Enum):
    """Where a prompt ends, relative to the reply's reasoning."""

    BEFORE = auto()
    """The model decides whether to reason."""
    WITHIN = auto()
    """The template has opened the reasoning."""
    AFTER = auto()
    """The template has closed the reasoning, or opened the answer."""


@dataclass(frozen=True)
class ReasoningFormat:
    """The markup with which one model family sets its reasoning apart from its answer."""

    opening: str
    closing: str
    answer_opening: str = ""
    ignored_markup: tuple[str, ...] = ()
    """Markup around the answer that is dropped. A model that has any may also go back to reasoning in its answer."""

    def phase_after(self, prompt: str) -> ReasoningPhase:
        """Return the phase in which the reply to a rendered prompt starts."""
        end = prompt[-200:].rstrip()
        if end.endswith(self.opening):
            return ReasoningPhase.WITHIN
        return (
            ReasoningPhase.AFTER
            if end.endswith(self.answer_opening or self.closing)
            else ReasoningPhase.BEFORE
        )


_FORMATS = [
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<mm:think>", "</mm:think>"),
    ReasoningFormat("<ifm|think>", "</ifm|think>"),
    ReasoningFormat("<|channel>thought", "<channel|>", ignored_markup=("<channel|>",)),
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer_opening="<|channel|>final<|message|>",
        ignored_markup=(
            *(f"<|channel|>{channel}" for channel in ("final", "commentary", "analysis")),
            *(" <|constrain|>json", " <|constrain|>JSON", "<|message|>", "<|end|>", "<|start|>assistant"),
            " to=assistant",
        ),
    ),
    ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer_opening="<|open|>response<|sep|>",
        ignored_markup=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
]


def find_reasoning_format(*texts: str) -> ReasoningFormat | None:
    """Return the format whose opening or closing tag occurs in one of the texts. Earlier texts win."""
    for text in texts:
        for candidate in _FORMATS:
            if candidate.opening in text or candidate.closing in text:
                return candidate
    return None


def reasoning_variables(options: ChatOptions) -> dict[str, Any]:
    """Return the template variables that turn reasoning on or off. There are none if the request does not say."""
    effort, budget = options.reasoning_effort, options.reasoning_budget
    kwargs = options.chat_template_kwargs
    enabled = kwargs.get("enable_thinking", kwargs.get("thinking"))
    if effort or budget is not None:
        enabled = effort != "none" and budget != 0
    if enabled is None:
        return {}
    variables = {"enable_thinking": enabled, "thinking": enabled}
    if not enabled:
        effort = "none"
    if effort:
        variables["reasoning_effort"] = _NEAREST_EFFORT.get(effort, effort)
    return variables


def budget_tokens(options: ChatOptions, *, supports_effort: bool) -> int | None:
    """Return the most tokens that a reply may reason for, or None for no limit.

    An effort sets a budget only if the template does not pass the effort on to the model.
    """
    if reasoning_variables(options).get("enable_thinking") is False:
        return 0
    if options.reasoning_budget is not None:
        return None if options.reasoning_budget < 0 else options.reasoning_budget
    return None if supports_effort else _BUDGET_BY_EFFORT.get(options.reasoning_effort or "")
