"""Parses a chat reply, as it is generated, into reasoning, an answer and tool calls.

The parser also switches the reply's constraint as each part begins. Reasoning and an unconstrained answer have none,
so they cost no token masks. From the tag of a tool call on, the rest of the reply is constrained.
"""

import secrets
from dataclasses import dataclass
from itertools import count

from corral.chat.cursor import Cursor, Resumable
from corral.chat.reasoning import ReasoningFormat, ReasoningPhase
from corral.chat.tools.formats import required_words
from corral.chat.tools.grammar import ToolCallGrammar
from corral.chat.tools.parser import ToolArgsParser
from corral.core.errors import InvalidRequestError
from corral.core.events import CallDelta, join_warnings
from corral.engine.output.parser import OutputParser, Part, Reasoning
from corral.engine.structured_output.constraint import Constraint
from corral.engine.structured_output.grammars import ReplyCheck
from corral.engine.structured_output.validation import UncheckedError

_PartType = type[str | Reasoning | CallDelta]


@dataclass(frozen=True)
class OutputSpec:
    """What a request's replies may hold. The defaults describe plain text.

    All replies to a request share one spec, so a parser copies a constraint before it uses it.
    """

    reasoning_format: ReasoningFormat | None = None
    phase: ReasoningPhase = ReasoningPhase.BEFORE
    reasoning_budget: int | None = None
    """The most tokens that reasoning may take, or None for no limit."""
    reasoning_end_constraint: Constraint | None = None
    """Forces the closing tag of the reasoning once the budget is spent."""
    initial_constraint: Constraint | None = None
    """Holds at the start of the reply. It allows the answer, or else the opening tag of the reasoning."""
    answer_constraint: Constraint | None = None
    """Holds after the reasoning, if the request asks for structured output or requires a tool call."""
    answer_check: ReplyCheck | None = None
    """Checks the finished answer against its whole schema."""
    tool_calls: ToolCallGrammar | None = None
    """The grammars of the tools that may be called."""
    marker_tokens: frozenset[int] = frozenset()
    """The special tokens in the markup of reasoning and tool calls, whose text the parser must see."""
    banned_tokens: tuple[int, ...] = ()
    """The tag of tool calls, if the request has tools and forbids calling them."""
    end_tokens: tuple[int, ...] = ()
    """The tokens that end a reply."""
    reply_prefix: str = ""
    """The start of the reply, if the caller wrote one. It is parsed, but its text is not returned."""


class ChatOutputParser(OutputParser):
    """The parser of one reply. `_parse_reply` is a generator that never ends, and each `push` resumes it."""

    def __init__(self, spec: OutputSpec) -> None:
        super().__init__()
        self._spec = spec
        self.markers = spec.marker_tokens
        # A reply that owes a constrained answer may not end inside its reasoning.
        self.forbidden_tokens = spec.banned_tokens + (spec.end_tokens if spec.answer_constraint else ())
        self.steers = bool(spec.tool_calls or spec.answer_constraint or spec.reasoning_end_constraint)
        self._cursor = Cursor(spec.reply_prefix)
        self._parts: list[Part] = []
        """The output that the next `push` or `flush` returns."""
        self._answer: list[str] = []
        """The answer so far, with the caller's prefix, if it is to be checked."""
        self._part_type: _PartType = str
        self._held_space: list[str] = []
        """Trailing white space, which is dropped if a marker follows it."""
        self._mid_line = False
        self._held_prefix_chars = 0
        """How much of the held-back text is the caller's reply prefix, and so must not be returned."""
        self._violated_constraint = False
        self._parser = self._parse_reply()
        next(self._parser)
        if self._violated_constraint:
            raise InvalidRequestError(
                "The prefilled reply contradicts the request's constraint or its tool_choice."
            )
        self._parts = [part for part in self._parts if isinstance(part, CallDelta)]
        self._held_prefix_chars = len(self._held_text)
        self._enforce_reasoning_budget()

    def push(self, text: str) -> list[Part]:
        if self._part_type is Reasoning:
            self.reasoning_tokens += 1
        self._cursor.feed(text)
        next(self._parser)
        self._enforce_reasoning_budget()
        parts, self._parts = self._parts, []
        return parts

    def flush(self) -> list[Part]:
        if self._part_type is not CallDelta:
            self._emit(self._held_text)
        # A number that is cut short is still JSON, but no finished answer.
        if self._spec.answer_check and self.constraint and self.constraint.satisfied:
            self._spec.answer_check("".join(self._answer))
        return self._parts

    def _parse_reply(self) -> Resumable[None]:
        """Parse any blocks of reasoning, and then the answer or the tool calls."""
        spec, cursor = self._spec, self._cursor
        reasoning, opened_by_prompt = spec.reasoning_format, spec.phase is ReasoningPhase.WITHIN
        self._switch_constraint(None if opened_by_prompt else spec.initial_constraint)
        while reasoning and (
            opened_by_prompt
            or (yield from cursor.read_longest([reasoning.opening, f"\n{reasoning.opening}"]))
        ):
            opened_by_prompt = False
            yield from self._parse_reasoning(reasoning)
            self._switch_constraint(spec.answer_constraint)
            yield from cursor.skip_chars("\n")
        tool_calls = spec.tool_calls
        if not spec.answer_constraint:
            yield from self._parse_free_answer()
        elif tool_calls and (yield from self._tool_name_follows(tool_calls, tool_calls.format.opening)):
            yield from self._parse_tool_calls(tool_calls, tool_calls.format.opening)
        if reasoning:
            yield from cursor.read_longest([reasoning.answer_opening])
        yield from cursor.read_until((), self._emit)

    def _parse_reasoning(self, reasoning: ReasoningFormat) -> Resumable[None]:
        """Parse a block of reasoning through its closing tag. A tool call may start inside it."""
        self._begin_part(Reasoning)
        self.constraint = None
        cursor, tool_calls = self._cursor, self._spec.tool_calls
        tag = tool_calls.format.tag if tool_calls else ""
        markers = (*reasoning.closings, tag) if tag else reasoning.closings
        yield from cursor.skip_chars("\n")
        while (marker := (yield from cursor.read_until(markers, self._emit_trimmed))) == tag:
            assert tool_calls
            lead = tag + tool_calls.format.after_tag
            # A model that only mentions the tag in its reasoning names no tool after it.
            if (yield from self._tool_name_follows(tool_calls, lead)):
                yield from self._parse_tool_calls(tool_calls, lead)
            self._emit_trimmed(cursor.take(len(tag)))
        cursor.take(len(marker))
        self._begin_part(str)

    def _parse_free_answer(self) -> Resumable[None]:
        """Parse an unconstrained answer, watching for tool calls and for more reasoning. This never returns."""
        cursor, reasoning, tool_calls = self._cursor, self._spec.reasoning_format, self._spec.tool_calls
        dropped: tuple[str, ...] = ()
        if reasoning and reasoning.ignored_markup:
            dropped = (*reasoning.ignored_markup, reasoning.opening)
        tag, first_word = (tool_calls.format.tag, tool_calls.format.first_word) if tool_calls else ("", "")
        markers = (*dropped, *filter(None, (tag, first_word)))
        while True:
            marker = yield from cursor.read_until(markers, self._emit_trimmed if tool_calls else self._emit)
            # The tag commits the model to a call. Without the tag, only a line that goes on to a tool's name does.
            if tool_calls and (marker == tag or (marker == first_word and not self._mid_line)):
                lead = tag + tool_calls.format.after_tag if marker == tag else ""
                if (yield from self._tool_name_follows(tool_calls, lead, wait=not lead)):
                    yield from self._parse_tool_calls(tool_calls, lead)
            if cursor.take(len(marker)) not in dropped:
                self._emit_trimmed(marker)
            elif reasoning and marker == reasoning.opening:
                yield from self._parse_reasoning(reasoning)

    def _tool_name_follows(
        self, grammar: ToolCallGrammar, lead: str, *, wait: bool = True
    ) -> Resumable[bool]:
        """Look ahead, without consuming text, for the pattern `lead` and a call up to its tool's name.

        With `wait` off, it is enough that the text so far could still become one.
        """
        lookahead, num_checked = grammar.name_constraint(lead), 0
        while lookahead.follow(self._cursor.unread[num_checked:]) and not lookahead.satisfied:
            if not wait:
                return True
            num_checked = len(self._cursor.unread)
            yield
        return lookahead.satisfied

    def _parse_tool_calls(self, grammar: ToolCallGrammar, lead: str) -> Resumable[None]:
        """Parse tool calls, the first of which follows the pattern `lead`. This never returns: calls end a reply."""
        cursor, tool_format = self._cursor, grammar.format
        self._begin_part(CallDelta)
        for index in count():
            self._switch_constraint(grammar.name_constraint(lead))
            yield from cursor.skip_past(required_words(lead + tool_format.before_name))
            yield from self._parse_tool_call(grammar, index)
            yield from cursor.skip_past(required_words(tool_format.after_arguments))
            separator, lead = tool_format.split_separator()
            yield from cursor.skip_past(required_words(separator))
            if not separator:
                yield from cursor.read_until(
                    () if tool_format.separator is None else (tool_format.first_word,)
                )

    def _parse_tool_call(self, grammar: ToolCallGrammar, index: int) -> Resumable[None]:
        """Parse one call, from the tool's name to the end of the arguments."""
        cursor = self._cursor
        yield from cursor.skip_chars(" \n")
        name = yield from cursor.read_longest(grammar.tools)
        tool = grammar.tools[name]
        self._switch_constraint(tool.constraint)
        self._parts.append(CallDelta(index, id=f"call_{secrets.token_hex(12)}", name=name))
        self.called = True
        if tool.unenforced:
            keywords = ", ".join(sorted(tool.unenforced))
            self._warn(f"The schema of {name} was enforced only in part, without {keywords}.")
        yield from cursor.skip_past(required_words(grammar.format.after_name))
        arguments: list[str] = []

        def emit(piece: str) -> None:
            arguments.append(piece)
            self._parts.append(CallDelta(index, piece))

        yield from ToolArgsParser(cursor, grammar.format, tool, emit).parse()
        # An error would end an agent's session, whereas a tool that refuses its arguments lets the model try again.
        try:
            if violation := tool.validator.violation("".join(arguments), grammar.check_budget):
                self._warn(f"The arguments of {name} break its schema, {violation}.")
        except UncheckedError as cause:
            self._warn(f"A call of {name} could not be checked, since {cause}.")

    def _warn(self, warning: str) -> None:
        if warning not in (self.warning or ""):
            self.warning = join_warnings(self.warning, warning)

    def _begin_part(self, part_type: _PartType) -> None:
        self._part_type = part_type
        self._held_space = []
        self._mid_line = False
        self._held_prefix_chars = 0

    def _switch_constraint(self, constraint: Constraint | None) -> None:
        """Put the rest of the reply under a copy of `constraint`, and advance that over the unread text.

        The token that ended the last part may have begun this one. If it began it wrongly, the unread text is dropped.
        """
        if constraint is None:
            self.constraint = None
            return
        self.constraint = constraint.copy()
        if self.constraint.follow(self._cursor.unread):
            return
        # A stage of a tool call may have ended inside the unread text, and the next stage then takes over.
        if self._part_type is CallDelta and self.constraint.satisfied:
            return
        self._cursor.take(len(self._cursor.unread))
        self.constraint = constraint.copy()
        self._violated_constraint = True

    def _enforce_reasoning_budget(self) -> None:
        end, budget = self._spec.reasoning_end_constraint, self._spec.reasoning_budget or 0
        if end and self._part_type is Reasoning and not self.constraint and self.reasoning_tokens >= budget:
            self.constraint = end.copy()

    @property
    def _held_text(self) -> str:
        """The text that has arrived, and has been neither output nor dropped."""
        return "".join(self._held_space) + self._cursor.unread

    def _emit(self, text: str) -> None:
        """Output text as reasoning or as answer, except for what the caller wrote."""
        if self._spec.answer_check and self._part_type is str:
            self._answer.append(text)
        skipped = self._held_prefix_chars
        text, self._held_prefix_chars = text[skipped:], max(skipped - len(text), 0)
        if text:
            self._parts.append(Reasoning(text) if self._part_type is Reasoning else text)

    def _emit_trimmed(self, text: str) -> None:
        """Output text, but hold its trailing white space back until more text follows."""
        if body := text.rstrip():
            self._emit("".join(self._held_space) + body)
            self._held_space, self._mid_line = [], True
        space = text[len(body) :]
        if "\n" in space:
            self._mid_line = False
        self._held_space.append(space)
