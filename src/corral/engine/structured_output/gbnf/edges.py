"""Finds how the texts of a part of a GBNF grammar can begin and go on, by running it on all characters at once.

The search is bounded by a count of steps, so it may miss a character. A set of characters is an integer's bits.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import NamedTuple

from corral.engine.structured_output.gbnf.parser import Characters, Group, Literal, Node, Reference, Repeat

_STEPS_FOR_A_PART = 1_000
_STEPS_FOR_A_GRAMMAR = 300_000
# Beyond ASCII, a block of this many characters shares a bit, which keeps the sets small.
_BLOCK = 128


class Edges(NamedTuple):
    first: int = 0
    """The characters with which a text can begin."""
    may_be_empty: bool = False
    further: int = 0
    """The characters with which a text that is complete can go on."""


class _Again(NamedTuple):
    """The place after one round of a repetition."""

    repeat: Repeat


_Stack = tuple[Node | _Again | int, ...]
"""What is still to be matched, in one way of reading a text."""


class _OutOfStepsError(Exception):
    pass


class EdgeFinder:
    """Finds and remembers the `Edges` of sequences in one grammar."""

    def __init__(self, rules: dict[str, Group]) -> None:
        self._rules = rules
        self._known: dict[_Stack, Edges] = {}
        self._steps = self._limit = 0

    def of(self, items: Sequence[Node]) -> Edges:
        if (start := tuple(items)) not in self._known:
            self._known[start] = Edges(may_be_empty=not start)
            self._limit = min(self._steps + _STEPS_FOR_A_PART, _STEPS_FOR_A_GRAMMAR)
            with suppress(_OutOfStepsError):
                self._search(start)
        return self._known[start]

    def _search(self, start: _Stack) -> None:
        """Visit the sets of stacks that texts lead to, the shortest texts first, and note what is found at once."""
        states = [frozenset([start])]
        for state in states:
            moves, is_complete = self._moves(state)
            allowed = reduce(or_, moves, 0)
            if state is states[0]:
                self._known[start] = Edges(allowed, is_complete)
            if is_complete:
                self._known[start] = self._known[start]._replace(further=self._known[start].further | allowed)
            for alike in self._partition(moves):
                following = frozenset(rest for bits in moves if bits & alike for rest in moves[bits])
                if following not in states:
                    states.append(following)

    def _moves(self, state: Iterable[_Stack]) -> tuple[dict[int, list[_Stack]], bool]:
        """Return the stacks that each set of characters leads to, and whether the text may end instead."""
        moves: dict[int, list[_Stack]] = {}
        pending, seen = list(state), set()
        while pending:
            stack = pending.pop()
            self._spend(1 + len(stack) // 16)
            if stack and stack not in seen:
                if isinstance(top := stack[0], int):
                    moves.setdefault(top, []).append(stack[1:])
                else:
                    pending += [way + stack[1:] for way in self._ways(top)]
            seen.add(stack)
        return moves, () in seen

    def _ways(self, item: Node | _Again) -> list[_Stack]:
        """Return what an item can stand for. Only whether a repetition's count may vary matters here."""
        match item:
            case Literal(text):
                self._spend(len(text) // 16)
                return [tuple(_bits(ord(character), ord(character)) for character in text)]
            case Characters(ranges, negated):
                self._spend(len(ranges) // 16)
                bits = reduce(or_, (_bits(low, high) for low, high in ranges if low <= high), 0)
                return [(~bits if negated else bits,)]
            case Reference(name):
                return [(self._rules[name],)]
            case Group(alternatives):
                self._spend(sum(1 + len(items) for items in alternatives) // 16)
                return [tuple(items) for items in alternatives]
            case Repeat(inner, least, most):
                once = (inner,) if most in (least, 1) else (inner, _Again(item))
                return [once] if least else [once, ()]
            case _Again(repeat):
                return [(repeat.item, item), ()]
        return []  # A token is no text.

    def _partition(self, sets: Iterable[int]) -> list[int]:
        """Split all characters into the largest parts that none of the sets divides."""
        parts = [-1]
        for bits in sets:
            self._spend(len(parts) // 16)
            parts = [piece for part in parts for piece in (part & bits, part & ~bits) if piece]
        return parts

    def _spend(self, steps: int) -> None:
        if self._steps + steps > self._limit:
            raise _OutOfStepsError
        self._steps += steps


def _bits(low: int, high: int) -> int:
    first, last = (code if code < _BLOCK else _BLOCK + code // _BLOCK for code in (low, high))
    return (2 << last) - (1 << first)
