"""Reads a chat reply as thoughts, an answer and calls, and sets the constraint of each part as it begins.

Thoughts and a free answer have none, so they cost no masks. From a call's tag on, the rest of the reply has one.
"""

import secrets
from dataclasses import dataclass
from itertools import count

import numpy as np

from corral.chat.cursor import Cursor, Reading
from corral.chat.reasoning import Phase, ReasoningFormat
from corral.chat.tools.formats import words
from corral.chat.tools.grammar import ToolCallGrammar
from corral.chat.tools.parser import ToolArgsParser
from corral.core.errors import InvalidRequestError
from corral.core.events import CallDelta
from corral.core.types import Floats
from corral.engine.output.parser import OutputParser, Part, Reasoning
from corral.engine.structured_output.constraint import Constraint


@dataclass(frozen=True)
class OutputSpec:
    """What a request's replies may hold. `Expectations()` is plain text."""

    thinking: ReasoningFormat | None = None
    phase: Phase = Phase.BEFORE
    budget_tokens: int | None = None
    thinking_end: Constraint | None = None
    """What is dictated when the budget is spent."""
    first: Constraint | None = None
    """`answer`, or the opening of the thinking."""
    answer: Constraint | None = None
    calls: ToolCallGrammar | None = None
    markers: frozenset[int] = frozenset()
    banned: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()
    prefill: str = ""


class ChatOutputParser(OutputParser):
    def __init__(self, expected: OutputSpec) -> None:
        super().__init__()
        self._expected = expected
        self.markers = expected.markers
        self.steers = bool(expected.calls or expected.answer or expected.thinking_end)
        self._text = Cursor(expected.prefill)
        self._parts: list[Part] = []
        self._kind: type[str | Reasoning | CallDelta] = str
        self._space: list[str] = []
        """White space that is dropped if a marker follows it."""
        self._mid_line = False
        self._prefilled = 0
        """How much of the held text the caller wrote, and so must not get back."""
        self._strayed = False
        self._reading = self._read()
        next(self._reading)
        if self._strayed:
            raise InvalidRequestError(
                "The prefilled reply contradicts the request's constraint or its tool_choice."
            )
        self._parts = [part for part in self._parts if isinstance(part, CallDelta)]
        self._prefilled = len(self._held)
        self._watch_budget()

    def mask(self, logits: Floats) -> None:
        if self.constraint:
            self.constraint.mask(logits)
            return
        expected = self._expected
        # A reply that owes an answer may not end in its thinking.
        for token in expected.banned + (expected.ends if expected.answer else ()):
            logits[token] = -np.inf

    def push(self, text: str) -> list[Part]:
        self.reasoning_tokens += self._kind is Reasoning
        self._text.feed(text)
        next(self._reading)
        self._watch_budget()
        parts, self._parts = self._parts, []
        return parts

    def flush(self) -> list[Part]:
        if self._kind is not CallDelta:
            self._emit(self._held)
        return self._parts

    @property
    def _held(self) -> str:
        return "".join(self._space) + self._text.unread

    def _watch_budget(self) -> None:
        end, budget = self._expected.thinking_end, self._expected.budget_tokens or 0
        if end and self._kind is Reasoning and not self.constraint and self.reasoning_tokens >= budget:
            self.constraint = end.copy()

    def _emit(self, text: str) -> None:
        text, self._prefilled = text[self._prefilled :], max(self._prefilled - len(text), 0)
        if text:
            self._parts.append(Reasoning(text) if self._kind is Reasoning else text)

    def _say(self, text: str) -> None:
        if body := text.rstrip():
            self._emit("".join(self._space) + body)
            self._space, self._mid_line = [], True
        self._mid_line &= "\n" not in text[len(body) :]
        self._space.append(text[len(body) :])

    def _begin(self, kind: type[str | Reasoning | CallDelta]) -> None:
        self._kind, self._space, self._mid_line, self._prefilled = kind, [], False, 0

    def _steer(self, constraint: Constraint | None) -> None:
        """The token that ended the last part may have begun this one. If it began it wrongly, that much is dropped."""
        self.constraint = constraint and constraint.copy()
        if not (constraint and self.constraint) or self.constraint.follow(self._text.unread):
            return
        # A stage of a call may have ended within the text, and the next one then takes over.
        if not (self._kind is CallDelta and self.constraint.satisfied):
            self._text.take(len(self._text.unread))
            self.constraint, self._strayed = constraint.copy(), True

    def _read(self) -> Reading[None]:
        expected, text = self._expected, self._text
        thinking, opened = expected.thinking, expected.phase is Phase.WITHIN
        self._steer(None if opened else expected.first)
        while thinking and (opened or (yield from text.takes([thinking.opening, f"\n{thinking.opening}"]))):
            opened = False
            yield from self._think(thinking)
            self._steer(expected.answer)
            yield from text.skip_any("\n")
        if not expected.answer:
            yield from self._free_answer()
        elif expected.calls and (yield from self._names_a_tool(expected.calls.form.opening)):
            yield from self._calls(expected.calls.form.opening)
        if thinking:
            yield from text.takes([thinking.answer])
        yield from text.up_to((), self._emit)

    def _think(self, thinking: ReasoningFormat) -> Reading[None]:
        self._begin(Reasoning)
        self.constraint, text, calls = None, self._text, self._expected.calls
        tag = calls.form.tag if calls else ""
        yield from text.skip_any("\n")
        # A model that only muses on the tag names no tool after it.
        while (yield from text.up_to((thinking.closing, *filter(None, [tag])), self._say)) == tag:
            assert calls
            if (yield from self._names_a_tool(tag + calls.form.after_tag)):
                yield from self._calls(tag + calls.form.after_tag)
            self._say(text.take(len(tag)))
        text.take(len(thinking.closing))
        self._begin(str)

    def _free_answer(self) -> Reading[None]:
        text, thinking, calls = self._text, self._expected.thinking, self._expected.calls
        silent = (*thinking.silent, thinking.opening) if thinking and thinking.silent else ()
        tag, first_word = (calls.form.tag, calls.form.first_word) if calls else ("", "")
        markers = (*silent, *filter(None, (tag, first_word)))
        while True:
            marker = yield from text.up_to(markers, self._say if calls else self._emit)
            # The tag commits the model to a call. Without it, only a line that goes on to a tool's name does.
            if calls and (marker == tag or (marker == first_word and not self._mid_line)):
                lead = tag + calls.form.after_tag if marker == tag else ""
                if (yield from self._names_a_tool(lead, waits=not lead)):
                    yield from self._calls(lead)
            if text.take(len(marker)) not in silent:
                self._say(marker)
            elif thinking and marker == thinking.opening:
                yield from self._think(thinking)

    def _names_a_tool(self, lead: str, *, waits: bool = True) -> Reading[bool]:
        """Look ahead, without reading, for the start of a call. Unless it `waits`, it is enough that one may come."""
        assert self._expected.calls
        trial, seen = self._expected.calls.naming(lead), 0
        while trial.follow(self._text.unread[seen:]) and not trial.satisfied:
            if not waits:
                return True
            seen = len(self._text.unread)
            yield
        return trial.satisfied

    def _calls(self, lead: str) -> Reading[None]:
        """Never returns, since calls end a reply."""
        stages, text = self._expected.calls, self._text
        assert stages
        form = stages.form
        self._begin(CallDelta)
        for index in count():
            self._steer(stages.naming(lead))
            yield from text.skip(words(lead + form.head))
            yield from self._call(stages, index)
            yield from text.skip(words(form.tail))
            announcement, lead = form.another
            yield from text.skip(words(announcement))
            if not announcement:
                yield from text.up_to(() if form.between is None else (form.first_word,))

    def _call(self, stages: ToolCallGrammar, index: int) -> Reading[None]:
        """From its name to the end of its arguments."""
        yield from self._text.skip_any(" \n")
        name = yield from self._text.takes(stages.callees)
        callee = stages.callees[name]
        self._steer(callee.constraint)
        self._parts.append(CallDelta(index, id=f"call_{secrets.token_hex(12)}", name=name))
        self.called = True
        if callee.ignored:
            ignored = ", ".join(sorted(callee.ignored))
            self.warning = f"The schema of {name} was enforced only in part, without {ignored}."
        yield from self._text.skip(words(stages.form.middle))
        yield from ToolArgsParser(
            self._text, stages.form, callee, lambda more: self._parts.append(CallDelta(index, more))
        ).read()
