"""Parses a GBNF grammar into a tree for each rule. A mistake raises `ValueError`."""

import re
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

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
_BOUNDS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
# A longer chain of rules overflows llguidance's stack.
_MAX_RULES = 10_000


@dataclass(frozen=True)
class Literal:
    text: str


@dataclass(frozen=True)
class Characters:
    """Any one character in the ranges of code points, or if `negated` any other."""

    ranges: tuple[tuple[int, int], ...]
    negated: bool


@dataclass(frozen=True)
class Tokens:
    """Any one of the tokens, which are listed as in `1,5-9`, or if `negated` any other."""

    ids: str
    negated: bool


@dataclass(frozen=True)
class Reference:
    name: str


@dataclass(eq=False)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(eq=False)
class Group:
    """A rule's body, or what stands in parentheses."""

    alternatives: list[list["Node"]]


Node = Literal | Characters | Tokens | Reference | Repeat | Group


class _Lexeme(NamedTuple):
    kind: str
    text: str


def parse(grammar: str, vocab: Vocab) -> dict[str, Group]:
    """Return the body of each rule, by its name."""
    rules = {}
    for name, lexemes in _split_rules(grammar).items():
        rules[name] = _group(lexemes, vocab)
        if lexemes:
            raise ValueError(f"the rule {name!r} has a ')' too many")
    return rules


def _split_rules(grammar: str) -> dict[str, deque[_Lexeme]]:
    """Return the lexemes of each rule's body, which runs up to the next `name ::=`."""
    rules: dict[str, deque[_Lexeme]] = {}
    body: deque[_Lexeme] | None = None
    for match in _LEXEME.finditer(grammar):
        kind = str(match.lastgroup)
        if kind == "head":
            body = rules[match[kind]] = deque()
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


def _group(rest: deque[_Lexeme], vocab: Vocab) -> Group:
    """Parse and remove the lexemes up to the end of a rule or a group."""
    alternatives: list[list[Node]] = [[]]
    while rest and rest[0] != ("mark", ")"):
        lexeme, items = rest.popleft(), alternatives[-1]
        if lexeme == ("mark", "|"):
            alternatives.append([])
        elif lexeme.kind != "repeat":
            items.append(_item(lexeme, rest, vocab))
        elif items:
            items[-1] = _repeated(items[-1], lexeme.text)
        else:
            raise ValueError(f"{lexeme.text} has nothing before it to repeat")
    return Group(alternatives)


def _item(lexeme: _Lexeme, rest: deque[_Lexeme], vocab: Vocab) -> Node:
    match lexeme:
        case "name", name:
            return Reference(name)
        case "literal", text:
            return Literal("".join(map(_unescape, _CHARACTER.findall(text))))
        case "characters", text:
            return _character_class(text)
        case "token", text:
            return Tokens(_token_ids(text.removeprefix("!"), vocab), negated=text.startswith("!"))
        case "mark", ".":
            return Characters((), negated=True)
    group = _group(rest, vocab)
    if not rest:
        raise ValueError("a '(' has no ')'")
    rest.popleft()
    return group


def _token_ids(token: str, vocab: Vocab) -> str:
    """Return the ids and ranges of ids that `<[1,5-9]>` or a token's name such as `<think>` stands for."""
    if ids := _TOKEN_IDS.fullmatch(token):
        return ids[1]
    tokens = vocab.encode(token, parse_special=True)
    if len(tokens) != 1:
        raise ValueError(f"{token:.40} is not one token of this model")
    return str(tokens[0])


def _repeated(item: Node, repeat: str) -> Node:
    bounds = _BOUNDS.get(repeat, repeat)[1:-1].split(",")
    least, most = int(bounds[0]), int(bounds[-1]) if bounds[-1].strip() else None
    return Literal("") if least == most == 0 else Repeat(item, least, most)


def _unescape(character: str) -> str:
    if len(character) > 2:
        return chr(int(character[2:], 16))
    if len(character) == 2 and character[1] not in _ESCAPES:
        raise ValueError(f"{character} is not an escape")
    return _ESCAPES[character[1]] if len(character) == 2 else character


def _character_class(source: str) -> Node:
    characters = deque(_CHARACTER.findall(source.removeprefix("^")))
    ranges = []
    while characters:
        low = high = characters.popleft()
        if len(characters) > 1 and characters[0] == "-":
            characters.popleft()
            high = characters.popleft()
        ranges.append((ord(_unescape(low)), ord(_unescape(high))))
    # llama.cpp takes a class without characters to match the empty text.
    return Characters(tuple(ranges), negated=source.startswith("^")) if ranges else Literal("")
