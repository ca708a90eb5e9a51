"""Translates a GBNF grammar, as llama.cpp reads it, to llguidance's Lark syntax.

llguidance 1.9 has a translator too. That one knows no tokens, garbles escapes and rule names, lets `.` miss a newline,
and leaves the root to a greedy lexer, under which `[a-z]+ "s"` can never end.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from corral.core.errors import InvalidRequestError
from corral.core.vocab import Vocab

_SPACE = r"(?:\s|\#[^\r\n]*)*+"
_LEXEME = re.compile(
    rf"""{_SPACE}(?:
        (?P<head>[\w-]+){_SPACE}::= | (?P<name>[\w-]+)
        | "(?P<literal>(?:\\.|[^"\\])*+)" | \[(?P<characters>(?:\\.|[^\]\\])*+)\] | (?P<token>!?<[^>]*>)
        | (?P<repeat>[*+?]|\{{\s*\d+\s*(?:,\s*\d*\s*)?\}}) | (?P<mark>[()|.]) | (?P<end>\Z) | (?P<stray>.{{1,20}})
    )""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_TOKEN_IDS = re.compile(r"<\[(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*)\]>")
# One character of a literal or a class, which may be an escape.
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in '\\"[]-'}
# A longer chain of rules overflows llguidance's stack.
_MAX_RULES = 10_000
# These end the names of added rules: one for white space that is no terminal, and one without its last white space.
_APART, _TRIMMED = " apart", " trimmed"


class _Lexeme(NamedTuple):
    kind: str
    text: str


def to_lark(grammar: str, vocab: Vocab) -> str:
    """Translate a GBNF grammar to Lark. Raise `InvalidRequestError` if it is not valid."""
    try:
        return (
            _Translator(_with_space_apart(_split_rules(grammar)), vocab).write().encode().decode()
        )  # No lone surrogate passes.
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"The grammar is not valid GBNF: {error}") from None


def lark_literal(text: str) -> str:
    """Quote text as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _split_rules(grammar: str) -> dict[str, list[_Lexeme]]:
    """Return the lexemes of each rule's body, which runs up to the next `name ::=`."""
    rules: dict[str, list[_Lexeme]] = {}
    body: list[_Lexeme] | None = None
    for match in _LEXEME.finditer(grammar):
        kind = str(match.lastgroup)
        if kind == "head":
            body = rules[match[kind]] = []
        elif kind == "end":
            break
        elif kind == "stray" or body is None:
            line = grammar.count("\n", 0, match.start(kind)) + 1
            raise ValueError(f"line {line} cannot be read at {match[kind][:20]!r}")
        else:
            body.append(_Lexeme(kind, match[kind]))
    if len(rules) > _MAX_RULES:
        raise ValueError(f"it has {len(rules)} rules, and at most {_MAX_RULES} are allowed")
    return rules


def _regular_rules(rules: dict[str, list[_Lexeme]]) -> Iterator[str]:
    """Yield the rules that lead to no recursion and no token. Each is a regular expression over characters."""
    # A rule with a token is made to depend on itself, so that it is left out together with the recursive ones.
    order = TopologicalSorter(
        {
            name: {text if kind == "name" else name for kind, text in body if kind in ("name", "token")}
            for name, body in rules.items()
        }
    )
    with suppress(CycleError):  # The sorter still yields every rule that depends on no cycle.
        order.prepare()
    while ready := order.get_ready():
        yield from ready
        order.done(*ready)


def _with_space_apart(rules: dict[str, list[_Lexeme]]) -> dict[str, list[_Lexeme]]:
    """Rewrite a recursive grammar that asks for white space, so that no terminal ends in a rule of optional space.

    A terminal matches as much as it can. In `term "\\n"` with `term ::= [a-z]+ ws`, it would swallow each line break,
    and the reply could never end. So `ws` is split off, and left to the parser, which tries every length.
    """
    regular = [name for name in _regular_rules(rules) if name in rules]
    recursive = rules.keys() - regular
    blank = {name for name in regular if all(_is_space(one) for one in rules[name] if not _is_syntax(one))}
    last_space = {name: name for name in blank if _may_be_empty(rules[name])}
    demanded = {_Lexeme("name", name) for name in blank - last_space.keys()}
    if not any(one in demanded or _is_space(one, 1) for name in recursive for one in rules[name]):
        return rules
    result = rules | {name + _APART: rules[name] for name in last_space}
    result |= {name + _TRIMMED: [] for name in last_space}
    for name in regular:  # Each comes after those that it refers to.
        body, ends = rules[name], _last_places(rules[name])
        spaces = {
            last_space.get(body[at].text) if at >= 0 and body[at].kind == "name" else None for at in ends
        }
        if len(spaces) == 1 and (space := spaces.pop()):
            last_space[name] = space
            result[name + _TRIMMED] = [
                _Lexeme("name", one.text + _TRIMMED) if at in ends else one for at, one in enumerate(body)
            ]

    def split(one: _Lexeme) -> list[_Lexeme]:
        if one.kind != "name" or one.text not in last_space:
            return [one]
        text = [] if one.text in blank else [_Lexeme("name", one.text + _TRIMMED)]
        return [
            _Lexeme("mark", "("),
            *text,
            _Lexeme("name", last_space[one.text] + _APART),
            _Lexeme("mark", ")"),
        ]

    return result | {name: [piece for one in rules[name] for piece in split(one)] for name in recursive}


def _is_syntax(lexeme: _Lexeme) -> bool:
    return lexeme.kind in ("mark", "repeat") and lexeme.text != "."


def _is_space(lexeme: _Lexeme, length: int | None = None) -> bool:
    """Whether a literal or a class is white space, or else its first `length` characters are."""
    characters = _CHARACTER.findall(lexeme.text)[:length] if lexeme.kind in ("literal", "characters") else []
    return "".join(map(_unescape, characters)).isspace()


def _last_places(body: list[_Lexeme]) -> set[int]:
    """Return the index of the last lexeme of each of a rule's alternatives, or -1 for an empty one."""
    places, depth, last = set(), 0, -1
    for at, one in enumerate(body):
        depth += {("mark", "("): 1, ("mark", ")"): -1}.get(one, 0)
        if one == ("mark", "|") and not depth:
            places.add(last)
            last = -1
        else:
            last = at
    return places | {last}


def _may_be_empty(body: list[_Lexeme]) -> bool:
    """Whether a rule has an empty alternative, or is one optional item."""
    atoms = [one for one in body if one.kind != "mark"]
    is_optional = (
        len(atoms) == 2 and atoms[1].kind == "repeat" and re.match(r"[*?]|\{\s*0\s*,", atoms[1].text)
    )
    return bool(is_optional) or -1 in _last_places(body)


class _Translator:
    """Writes GBNF's rules as Lark, renamed by number.

    A regular rule gets an upper-case name, which makes it a terminal. llguidance matches those far faster.
    """

    def __init__(self, rules: dict[str, list[_Lexeme]], vocab: Vocab) -> None:
        self._rules, self._vocab = rules, vocab
        regular = {name for name in _regular_rules(rules) if not name.endswith(_APART)}
        self._names = {name: f"{'RULE' if name in regular else 'rule'}_{i}" for i, name in enumerate(rules)}

    def write(self) -> str:
        lines = [f"start: {self._reference('root')}"]
        for name, body in self._rules.items():
            lines.append(f"{self._names[name]}: {self._alternatives(rest := deque(body))}")
            if rest:
                raise ValueError(f"the rule {name!r} has a ')' too many")
        return "\n".join(lines)

    def _alternatives(self, rest: deque[_Lexeme]) -> str:
        """Translate and remove the lexemes up to the end of a rule or a group."""
        sequences: list[list[str]] = [[]]
        while rest and rest[0] != ("mark", ")"):
            lexeme, items = rest.popleft(), sequences[-1]
            if lexeme == ("mark", "|"):
                sequences.append([])
            elif lexeme.kind != "repeat":
                items.append(self._item(lexeme, rest))
            elif items:
                items[-1] = _repeated(items[-1], lexeme.text)
            else:
                raise ValueError(f"{lexeme.text} has nothing before it to repeat")
        return " | ".join(" ".join(items) or '""' for items in sequences)

    def _item(self, lexeme: _Lexeme, rest: deque[_Lexeme]) -> str:
        match lexeme:
            case "name", name:
                return self._reference(name)
            case "literal", text:
                return lark_literal("".join(map(_unescape, _CHARACTER.findall(text))))
            case "characters", text:
                return _character_class(text)
            case "token", text:
                return f"<[{'^' if text.startswith('!') else ''}{self._token_ids(text.removeprefix('!'))}]>"
            case "mark", ".":
                return "/(?s:.)/"
        group = self._alternatives(rest)
        if not rest:
            raise ValueError("a '(' has no ')'")
        rest.popleft()
        return f"({group})"

    def _reference(self, name: str) -> str:
        if name not in self._names:
            raise ValueError(f"there is no rule {name!r}")
        return self._names[name]

    def _token_ids(self, token: str) -> str:
        """Return the ids and ranges of ids that `<[1,5-9]>` or a token's name such as `<think>` stands for."""
        if ids := _TOKEN_IDS.fullmatch(token):
            return ids[1]
        tokens = self._vocab.encode(token, parse_special=True)
        if len(tokens) != 1:
            raise ValueError(f"{token:.40} is not one token of this model")
        return str(tokens[0])


def _repeated(item: str, repeat: str) -> str:
    bounds = "".join(repeat.split())
    return '""' if re.fullmatch(r"\{0+(,0+)?\}", bounds) else f"({item}){bounds}"


def _unescape(character: str) -> str:
    if len(character) > 2:
        return chr(int(character[2:], 16))
    if len(character) == 2 and character[1] not in _ESCAPES:
        raise ValueError(f"{character} is not an escape")
    return _ESCAPES[character[1]] if len(character) == 2 else character


def _character_class(source: str) -> str:
    """Translate the inside of a GBNF character class to a Lark regular expression of hex escapes."""
    characters = deque(_CHARACTER.findall(source.removeprefix("^")))
    items = []
    while characters:
        ends = [characters.popleft()]
        if len(characters) > 1 and characters[0] == "-":
            characters.popleft()
            ends.append(characters.popleft())
        items.append("-".join(f"\\x{{{ord(_unescape(end)):x}}}" for end in ends))
    # llama.cpp takes a class without characters to match the empty text.
    return f"/[{'^' if source.startswith('^') else ''}{''.join(items)}]/" if items else '""'
