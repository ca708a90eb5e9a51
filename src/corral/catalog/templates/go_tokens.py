"""Splits a Go `text/template` into its text and its actions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from corral.core.errors import ModelError

_SPACE = " \t\r\n"
_MAX_TOKENS = 100
_OPENING = re.compile(r"\{\{(?P<trim>-[ \t\r\n])?(?:/\*.*?\*/)?", re.DOTALL)
_CLOSING = re.compile(r"\s*?(?P<trim>[ \t\r\n]-)?\}\}")
_TOKEN = re.compile(
    r"""\s*(
        "(?:[^"\\\n]|\\[abfnrtv\\"]|\\x[0-7][0-9a-fA-F]|\\u[0-9a-fA-F]{4})*" | `[^`]*`
        | -?(?:0|[1-9][0-9]{0,18})(?:\.[0-9]+)?(?![\w.])
        | (?:\$\w*|\))(?:\.\w+)* | (?:\.\w+)+ | [A-Za-z_]\w* | := | [.(|,=]
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class GoTemplate:
    text: str
    place: str = field(compare=False)
    """The file that holds it."""
    first_line: int = field(default=1, compare=False)

    def fault(self, line: int, cause: str) -> ModelError:
        return ModelError(f"{self.place}, line {self.first_line + line}: the Go template {cause}.")

    def mentions(self, name: str) -> bool:
        return name in _fields(self)


@dataclass(frozen=True)
class Action:
    tokens: list[str]
    line: int


def split(template: GoTemplate) -> Iterator[str | Action]:
    """Comments are dropped, and so is the white space that `{{-` and `-}}` trim."""
    text, at, line, trims = template.text, 0, 0, False
    while opening := _OPENING.search(text, at):
        before = text[at : opening.start()]
        line += before.count("\n")
        before = before.lstrip(_SPACE) if trims else before
        yield before.rstrip(_SPACE) if opening["trim"] else before

        tokens, closing = _action(template, opening.end(), line)
        if tokens:
            yield Action(tokens, line)
        at, trims = closing.end(), bool(closing["trim"])
        line += text.count("\n", opening.start(), at)
    yield text[at:].lstrip(_SPACE) if trims else text[at:]


def unquote(token: str) -> str:
    if token.startswith("`"):
        return token[1:-1]
    text = token[1:-1].encode("latin-1", "backslashreplace").decode("unicode_escape")
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("spells half of a surrogate pair")
    return text


@lru_cache(maxsize=1024)
def _fields(template: GoTemplate) -> set[str]:
    tokens = (token for part in split(template) if isinstance(part, Action) for token in part.tokens)
    return {name for token in tokens if token[0] in ".$)" for name in token.split(".")[1:]}


def _action(template: GoTemplate, at: int, line: int) -> tuple[list[str], re.Match[str]]:
    tokens: list[str] = []
    while not (closing := _CLOSING.match(template.text, at)):
        token = _TOKEN.match(template.text, at)
        if not token:
            rest = template.text[at:].lstrip()[:20]
            raise template.fault(line, f"cannot be read at {rest!r}" if rest else "has a `{{` with no `}}`")
        if len(tokens) == _MAX_TOKENS:
            raise template.fault(line, f"has an action of more than {_MAX_TOKENS} words")
        tokens.append(token[1])
        at = token.end()
    return tokens, closing
