"""Writes GBNF's rules as Lark, and chooses which parts of them become terminals.

A regular rule leads to no recursion and no token, so it can be a terminal, which llguidance matches hundreds of times
faster. But a terminal takes as much text as it can, where llama.cpp tries every length. Two rewrites make up for that:

- A regular rule that competes with its regular neighbors, as in `word "s"`, is joined with them into one terminal.
- A terminal that could swallow whatever is demanded next is taken apart, as far as needed, and left to the parser.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from corral.core.errors import InvalidRequestError
from corral.core.vocab import Vocab
from corral.engine.structured_output.gbnf.edges import EdgeFinder
from corral.engine.structured_output.gbnf.parser import (
    Characters,
    Group,
    Literal,
    Node,
    Reference,
    Repeat,
    Tokens,
    parse,
)

# The most items that are joined, or looked at to see what follows one.
_REACH = 16


def to_lark(grammar: str, vocab: Vocab) -> str:
    """Translate a GBNF grammar to Lark. Raise `InvalidRequestError` if it is not valid."""
    try:
        return _Translator(parse(grammar, vocab)).write().encode().decode()  # No lone surrogate passes.
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"The grammar is not valid GBNF: {error}") from None


def lark_literal(text: str) -> str:
    """Quote text as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class _Next(NamedTuple):
    """What comes after a part of the grammar, as sets of characters."""

    possible: int = 0
    demanded: int = 0
    """The characters that the part has to leave, or else the text could never go on."""


class _Translator:
    """Writes a rule as the terminal `RULE_n`, as the parser's `rule_n`, or as both."""

    def __init__(self, rules: dict[str, Group]) -> None:
        self._rules, self._edges = rules, EdgeFinder(rules).of
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._regular = set(_regular_rules(rules))
        self._terminals: dict[str, str] = {}
        """The name of each terminal that is no whole rule, by its expression."""
        self._next: dict[str, _Next] = {}
        """What comes after each of the parser's rules, in any place that refers to it."""
        self._pending: dict[str, None] = {}
        """The parser's rules that are to be written, for the first time or because more can come after them."""

    def write(self) -> str:
        lines = {"start": self._part(Reference("root"), _Next(), in_regular=False)}
        while self._pending:
            del self._pending[name := next(iter(self._pending))]
            lines[f"rule_{self._numbers[name]}"] = self._apart(
                self._rules[name], self._next[name], in_regular=name in self._regular
            )
        for name, body in self._rules.items():
            if name in self._regular:
                lines[f"RULE_{self._numbers[name]}"] = self._regex(body)
        lines |= {name: expression for expression, name in self._terminals.items()}
        return "\n".join(f"{name}: {expression}" for name, expression in lines.items())

    def _part(self, node: Node, after: _Next, *, in_regular: bool) -> str:
        """Write a part of a parser's rule. In a regular rule that is taken apart, as much as possible stays whole."""
        may_be_whole = (in_regular or isinstance(node, Reference)) and self._is_regular(node)
        if may_be_whole and not (after.demanded and self._edges([node]).further & after.demanded):
            return self._terminal([node])
        return self._apart(node, after, in_regular=in_regular)

    def _apart(self, node: Node, after: _Next, *, in_regular: bool) -> str:
        """Write a node so that the parser decides on its alternatives and repetitions."""
        match node:
            case Reference(name):
                known = self._next.get(name, after)
                merged = _Next(known.possible | after.possible, known.demanded | after.demanded)
                if merged != self._next.get(name):
                    self._next[name], self._pending[name] = merged, None
                return f"rule_{self._numbers[name]}"
            case Repeat(item, _, most):
                if most != 1:
                    after = after._replace(possible=after.possible | self._edges([item]).first)
                return _repetition(node, self._part(item, after, in_regular=in_regular))
            case Group(alternatives):
                return _choice(" ".join(self._sequence(one, after, in_regular)) for one in alternatives)
        return self._regex(node)

    def _sequence(self, items: list[Node], after: _Next, in_regular: bool) -> Iterator[str]:
        start = 0
        while start < len(items):
            item, end = items[start], start + 1
            if isinstance(item, Literal) and start and self._competes(items[start - 1], item):
                # Once the lexer has begun a longer terminal, it never goes back to a shorter one.
                yield from map(lark_literal, item.text)
            elif isinstance(item, Literal | Characters | Tokens):
                yield self._regex(item)
            elif isinstance(item, Reference) and (
                joined := self._joined(items[start : start + _REACH], after)
            ):
                yield self._terminal(joined)
                end = start + len(joined)
            else:
                following = self._following(item, items[end : end + _REACH], after, in_regular)
                yield self._part(item, following, in_regular=in_regular)
            start = end

    def _competes(self, node: Node, literal: Literal) -> bool:
        """Whether a node can go on with the first two characters of the literal after it."""
        if len(literal.text) < 2 or isinstance(node, Literal | Characters):
            return False
        return all(
            self._edges([node]).further & self._edges([Literal(one)]).first for one in literal.text[:2]
        )

    def _joined(self, items: list[Node], after: _Next) -> list[Node]:
        """Return the fewest leading items that, as one terminal, take nothing from what follows, if that is several."""
        for end, item in enumerate(items, 1):
            if not self._is_regular(item):
                break
            rest = self._edges(items[end:])
            possible = rest.first | (after.possible if rest.may_be_empty else 0)
            if not self._edges(items[:end]).further & possible:
                return items[:end] if end > 1 else []
        return []

    def _following(self, node: Node, rest: list[Node], after: _Next, in_regular: bool) -> _Next:
        """Return what comes after a node, given the rest of its sequence and what comes after that.

        An item that may be left out, or that can begin with a character that the node cannot take, demands nothing.
        Text such as `[^<]+` often competes with those to no harm, and would be too slow in the parser. But all items of
        a regular rule have their demands, so that it loses no text by being taken apart.
        """
        possible = 0
        for edges in (self._edges([item]) for item in rest):
            possible |= edges.first
            if not edges.may_be_empty:
                is_swallowed = not edges.first & ~self._edges([node]).further
                return _Next(possible, possible if in_regular else edges.first if is_swallowed else 0)
        return _Next(possible | after.possible, after.demanded | (possible if in_regular else 0))

    def _terminal(self, items: list[Node]) -> str:
        expression = " ".join(map(self._regex, items))
        if len(items) == 1 and not isinstance(items[0], Repeat | Group):
            return expression
        return self._terminals.setdefault(expression, f"PART_{len(self._terminals)}")

    def _regex(self, node: Node) -> str:
        """Write a regular node, or a token, as it stands."""
        match node:
            case Literal(text):
                return lark_literal(text)
            case Characters(ranges, negated):
                listed = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in ranges)
                return f"/[{'^' if negated else ''}{listed}]/" if ranges else "/(?s:.)/"
            case Tokens(ids, negated):
                return f"<[{'^' if negated else ''}{ids}]>"
            case Reference(name):
                return f"RULE_{self._numbers[name]}"
            case Repeat(item):
                return _repetition(node, self._regex(item))
            case Group(alternatives):
                return _choice(" ".join(map(self._regex, items)) for items in alternatives)

    def _is_regular(self, node: Node) -> bool:
        return all(isinstance(one, Reference) and one.name in self._regular for one in _dependencies(node))


def _regular_rules(rules: dict[str, Group]) -> Iterator[str]:
    """Yield the rules that lead to no recursion and no token. Raise `ValueError` if a rule is missing."""
    # A rule with a token is made to depend on itself, so that it is left out together with the recursive ones.
    needs = {
        name: {one.name if isinstance(one, Reference) else name for one in _dependencies(body)}
        for name, body in rules.items()
    }
    if missing := {"root"}.union(*needs.values()) - rules.keys():
        raise ValueError(f"there is no rule {min(missing)!r}")
    order = TopologicalSorter(needs)
    with suppress(CycleError):  # The sorter still yields every rule that depends on no cycle.
        order.prepare()
    while ready := order.get_ready():
        yield from ready
        order.done(*ready)


def _dependencies(node: Node) -> Iterator[Reference | Tokens]:
    pending = [node]
    while pending:
        match pending.pop():
            case Reference() | Tokens() as found:
                yield found
            case Repeat(item):
                pending.append(item)
            case Group(alternatives):
                pending += [item for items in alternatives for item in items]


def _repetition(repeat: Repeat, item: str) -> str:
    operand = f"({item})" if isinstance(repeat.item, Repeat) else item
    return f"{operand}{{{repeat.least},{'' if repeat.most is None else repeat.most}}}"


def _choice(alternatives: Iterator[str]) -> str:
    return "(" + " | ".join(one or '""' for one in alternatives) + ")"
