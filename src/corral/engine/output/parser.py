"""How a reply's text is read, and what may come next in it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from corral.config.options import Options
from corral.core.events import CallDelta
from corral.core.types import Floats
from corral.core.vocab import Vocab
from corral.engine.structured_output.constraint import Constraint


@dataclass(frozen=True)
class Reasoning:
    text: str


Part = str | Reasoning | CallDelta


def joined(parts: Iterable[Part]) -> list[Part]:
    """With neighbours of one kind made one, and no empty text."""
    result: list[Part] = []
    for part in filter(None, parts):
        match result[-1:], part:
            case [str(last)], str():
                result[-1] = last + part
            case [Reasoning(last)], Reasoning(text):
                result[-1] = Reasoning(last + text)
            case [CallDelta() as call], CallDelta(call_index, more) if call_index == call.index:
                result[-1] = replace(call, arguments=call.arguments + more)
            case _:
                result.append(part)
    return result


class OutputParser:
    """Takes a reply as plain text, under one constraint or none. The chat layer's also finds thoughts and calls."""

    markers: frozenset[int] = frozenset()
    """The special tokens that frame a reply's parts. Other control tokens are left out of the text that it reads."""
    steers = False
    """It changes `constraint` by what it reads, so it must get each token's text as soon as that is picked."""
    called = False
    reasoning_tokens = 0
    warning: str | None = None

    def __init__(self, constraint: Constraint | None = None) -> None:
        self.constraint = constraint

    def mask(self, logits: Floats) -> None:
        """Forbid, in place, every token that may not come next."""
        if self.constraint:
            self.constraint.mask(logits)

    def push(self, text: str) -> list[Part]:
        """Take the text of one token, which `constraint` has accepted already."""
        return [text]

    def flush(self) -> list[Part]:
        """What was held back when the reply ended."""
        return []


def plain_parsers(options: Options, vocab: Vocab, tenant: str) -> Callable[[], OutputParser]:
    constraint = Constraint.compile(options, vocab, tenant)
    return lambda: OutputParser(constraint and constraint.copy())
