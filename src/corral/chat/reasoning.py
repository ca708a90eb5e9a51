"""The markup that each model family puts around its reasoning.

A format is a line of `_FORMATS`, or else it is derived from how the chat template writes a reply.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto

_TAG = r"<[^<>\n]+>|\[[^\[\]\n]+\]"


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
    other_closings: tuple[str, ...] = ()
    """Tags with which the model sometimes ends its reasoning instead."""
    only_with: str = ""
    """A text that the template must hold, which tells this format from another with the same tags."""

    @property
    def closings(self) -> tuple[str, ...]:
        return (self.closing, *self.other_closings)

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


def _cohere(answer: str) -> ReasoningFormat:
    """Return Cohere's format, whose generations differ in the name of the tags around the answer."""
    start, end = f"<|START_{answer}|>", f"<|END_{answer}|>"
    return ReasoningFormat(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        answer_opening=start,
        ignored_markup=(start, end),
        other_closings=(start,),
        only_with=start,
    )


_FORMATS = [
    ReasoningFormat(
        "<think>", "</think>", ignored_markup=("<response>", "</response>"), only_with="<response></response>"
    ),
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<mm:think>", "</mm:think>"),
    ReasoningFormat("<ifm|think>", "</ifm|think>"),
    ReasoningFormat("<ifm|think_fast>", "</ifm|think_fast>", other_closings=("</ifm|think>",)),
    ReasoningFormat("<ifm|think_faster>", "</ifm|think_faster>", other_closings=("</ifm|think>",)),
    ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    ReasoningFormat(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", ignored_markup=("[END FINAL RESPONSE]",)
    ),
    _cohere("TEXT"),
    _cohere("RESPONSE"),
    ReasoningFormat(
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        answer_opening=" to=user<|message|>",
        ignored_markup=(
            *(" to=user<|message|>", " to=commentary<|message|>"),
            *("<|message|>", "<|eom|>", "<|start|>assistant"),
        ),
    ),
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


def find_reasoning_format(source: str, rendered: str = "") -> ReasoningFormat | None:
    """Return the known format whose tags occur in what a template has rendered, or else in its source."""
    for text in (rendered, source):
        for candidate in _FORMATS:
            if candidate.only_with in source and (candidate.opening in text or candidate.closing in text):
                return candidate
    return None


def mentions_reasoning(source: str) -> bool:
    """Whether a template seems to have a reasoning format, as far as that shows without running it."""
    return bool(find_reasoning_format(source) or re.search("reasoning_(content|effort)", source))


def format_for_prompt(prompt: str, usual: ReasoningFormat | None) -> ReasoningFormat | None:
    """Return the format of the reply to a prompt. It is not the `usual` one where each effort has its own tags."""
    if not usual:
        return None
    opened = (one for one in (usual, *_FORMATS) if one.phase_after(prompt) is ReasoningPhase.WITHIN)
    return next(opened, usual)


@dataclass(frozen=True)
class ReplyMarkup:
    """What a template writes around the texts of a reply, from the start of the prompt on."""

    before_reasoning: str
    between: str
    """What stands between the reasoning and the answer."""
    before_plain_answer: str
    """What precedes the answer in a reply that has no reasoning."""


def derive_reasoning_format(prompt: str, markup: ReplyMarkup) -> ReasoningFormat | None:
    """Return the format in which a template writes the reply to `prompt`, or None if it has no tags for reasoning."""

    def after_prompt(text: str) -> str:
        return text[len(prompt) :].strip("\n") if text.startswith(prompt) else ""

    between = markup.between.strip()
    last_tag = re.search(rf"(?:{_TAG})$", markup.before_reasoning.rstrip())
    end_tag = re.match(_TAG, between)
    if not (last_tag and end_tag):
        return None
    opening = after_prompt(markup.before_reasoning).rstrip() or last_tag[0]
    answer_opening = after_prompt(markup.before_plain_answer)
    closing = between.removesuffix(answer_opening).rstrip()
    if closing in ("", between):
        return ReasoningFormat(opening, between)
    # The reply is a series of blocks, so the tag that ends the reasoning also ends the answer, and more may follow.
    ignored = (answer_opening, end_tag[0], closing.removeprefix(end_tag[0]))
    return ReasoningFormat(opening, closing, answer_opening, tuple(filter(None, ignored)))
