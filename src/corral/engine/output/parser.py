"""The output parser's interface: it splits a reply's text into parts, and says which tokens may come next."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from corral.config.options import Options
from corral.core.events import CallDelta
from corral.core.vocab import Vocab
from corral.engine.structured_output.constraint import Constraint
from corral.engine.structured_output.grammars import ReplyCheck, check_of


@dataclass(frozen=True)
class Reasoning:
    """A piece of the model's reasoning."""

    text: str


Part = str | Reasoning | CallDelta
"""A piece of a parsed reply: answer text, reasoning, or some of a tool call."""


def merge_parts(parts: Iterable[Part]) -> list[Part]:
    """Merge neighboring parts of the same kind, and drop empty answer text."""
    rest = filter(None, parts)
    result = list(islice(rest, 1))
    for part in rest:
        match result[-1], part:
            case str(last), str():
                result[-1] = last + part
            case Reasoning(last), Reasoning(text):
                result[-1] = Reasoning(last + text)
            case CallDelta() as call, CallDelta(call_index, more) if call_index == call.index:
                result[-1] = replace(call, arguments=call.arguments + more)
            case _:
                result.append(part)
    return result


class OutputParser:
    """Parses a reply as plain text, under one constraint or none.

    The chat layer's subclass also finds reasoning and tool calls.
    """

    markers: frozenset[int] = frozenset()
    """The special tokens that delimit a reply's parts. Other control tokens are left out of the parser's text."""
    forbidden_tokens: tuple[int, ...] = ()
    """The tokens that may not come next while there is no `constraint`."""
    steers = False
    """Whether the parser changes `constraint` as it reads. If so, it needs each token as soon as that is sampled."""
    called = False
    """Whether the reply holds a tool call."""
    reasoning_tokens = 0
    warning: str | None = None
    """A warning for the reply's last delta."""

    def __init__(self, constraint: Constraint | None = None) -> None:
        self.constraint = constraint

    def push(self, text: str) -> list[Part]:
        """Parse the text of one token, which `constraint` has already accepted, and return the new parts."""
        return [text]

    def flush(self) -> list[Part]:
        """Return the parts that were still held back when the reply ended."""
        return []


class CheckedParser(OutputParser):
    """Parses a reply as plain text, and at its end checks what the constraint could not enforce."""

    def __init__(self, constraint: Constraint, check: ReplyCheck) -> None:
        super().__init__(constraint)
        self._check = check
        self._texts: list[str] = []

    def push(self, text: str) -> list[Part]:
        self._texts.append(text)
        return [text]

    def flush(self) -> list[Part]:
        # A number that is cut short is still JSON, but no finished answer.
        if self.constraint and self.constraint.satisfied:
            self._check("".join(self._texts))
        return []


def plain_parsers(options: Options, vocab: Vocab, tenant: str) -> Callable[[], OutputParser]:
    """Compile the request's constraint once, and return a factory of plain parsers that each get a copy."""
    constraint = Constraint.compile(options, vocab, tenant)
    if constraint and (check := check_of(options, tenant)):
        return lambda: CheckedParser(constraint.copy(), check)
    return lambda: OutputParser(constraint.copy() if constraint else None)
