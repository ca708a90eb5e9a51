"""Translates a GBNF grammar to llguidance's Lark syntax.

llguidance parses the GBNF, but this module writes the Lark. llguidance's own writer (1.9) garbles escapes and rule
names, lets `.` miss a newline, and leaves the root to a greedy lexer, under which `[a-z]+ "s"` can never end.
"""

import json
import re
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as gbnf

from corral.core.errors import InvalidRequestError

# One character of a GBNF literal or class, which may be an escape.
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
# A longer chain of rules overflows llguidance's stack.
_MAX_RULES = 10_000
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class _Parser(gbnf.GrammarParser):
    r"""llguidance's GBNF parser, changed to keep each escape as it was written.

    In llguidance 1.9, `GrammarParser._parse_char` strips the leading zeros of `\u` and `\U` escapes. So `\u00e9a`
    becomes `\ue9a`, in which the escape's end can no longer be found. There is no public hook, so this overrides the
    private method. tests/engine/test_structured_output.py fails if the override is no longer called or needed.
    """

    def _parse_char(self, pos: gbnf.Position) -> tuple[str, gbnf.Position]:
        _, after = super()._parse_char(pos)
        return pos.text[pos.pos : after.pos], after


def to_lark(grammar: str) -> str:
    """Translate a GBNF grammar to Lark. Raise `InvalidRequestError` if it is not valid."""
    try:
        rules = {name: rule.alternatives for name, rule in _Parser().parse(grammar).items()}
        if len(rules) > _MAX_RULES:
            raise ValueError(f"it has {len(rules)} rules, and at most {_MAX_RULES} are allowed")
        return _Writer(rules).write().encode().decode()  # An escape may spell half a surrogate pair.
    except (gbnf.GbnfToLarkError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"The grammar is not valid GBNF: {error}") from None


def lark_literal(text: str) -> str:
    """Quote text as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class _Writer:
    """Writes parsed GBNF rules as Lark. Rules are renamed by number, and an upper-case name makes a terminal."""

    def __init__(self, rules: dict[str, gbnf.ASTNode]) -> None:
        self._rules = rules
        # A rule without recursion is a regular expression, which llguidance matches far faster as a terminal.
        regular: set[str] = set()
        order = TopologicalSorter({name: _references(body) for name, body in rules.items()})
        with suppress(CycleError):  # The sorter still yields every rule that depends on no cycle.
            order.prepare()
        while ready := order.get_ready():
            regular.update(ready)
            order.done(*ready)
        self._names = {name: f"{'RULE' if name in regular else 'rule'}_{i}" for i, name in enumerate(rules)}

    def write(self) -> str:
        lines = [f"{self._names[name]}: {self._expression(body)}" for name, body in self._rules.items()]
        return "\n".join([f"start: {self._expression(gbnf.RuleRefNode('root'))}", *lines])

    def _expression(self, node: gbnf.ASTNode) -> str:
        match node:
            case gbnf.LiteralNode(value):
                return lark_literal("".join(map(_unescape, _CHARACTER.findall(value))))
            case gbnf.RegexNode("."):
                return "/(?s:.)/"
            case gbnf.RegexNode(characters):
                return _character_class(characters)
            case gbnf.RuleRefNode(name):
                if name not in self._names:
                    raise ValueError(f"there is no rule {name!r}")
                return self._names[name]
            case gbnf.RepetitionNode(_, _, 0) | gbnf.SequenceNode([]):
                return '""'
            case gbnf.RepetitionNode(inner, minimum, maximum):
                return f"({self._expression(inner)}){{{minimum},{'' if maximum is None else maximum}}}"
            case _:
                separator = " | " if isinstance(node, gbnf.AlternativeNode) else " "
                return f"({separator.join(map(self._expression, node.children()))})"


def _references(node: gbnf.ASTNode) -> set[str]:
    """Return the names of the rules that a node refers to."""
    if isinstance(node, gbnf.RuleRefNode):
        return {node.name}
    return set().union(*map(_references, node.children()))


def _unescape(character: str) -> str:
    if len(character) > 2:
        return chr(int(character[2:], 16))
    return _ESCAPES.get(character[1], character[1]) if len(character) == 2 else character


def _character_class(source: str) -> str:
    """Translate a GBNF character class to a Lark regular expression, with every character as a hex escape."""
    opening = "[^" if source.startswith("[^") else "["
    characters = _CHARACTER.findall(source[len(opening) : -1])
    items = []
    while characters:
        ranged = len(characters) > 2 and characters[1] == "-"
        item, characters = characters[: 3 if ranged else 1], characters[3 if ranged else 1 :]
        items.append("-".join(f"\\x{{{ord(_unescape(end)):x}}}" for end in item[::2]))
    return f"/{opening}{''.join(items)}]/"
