"""Cuts a Go template into text and actions, and each action into tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from corral.core.errors import ModelError

_SPACE = " \t\r\n"
_OPENING = re.compile(r"\{\{(?P<trim>-[ \t\r\n])?(?:/\*.*?\*/)?", re.DOTALL)
_CLOSING = re.compile(r"\s*?(?P<trim>[ \t\r\n]-)?\}\}")
_TOKEN = re.compile(
    r"""\s*(
        "(?:[^"\\\n]|\\[abfnrtv\\"]|\\[0-3][0-7]{2}|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8})*"
        | `[^`]*`
        | -?(?:0|[1-9][0-9]{0,18})(?:\.[0-9]+)?(?![\w.])
        | (?:\$\w*|\))(?:\.\w+)* | (?:\.\w+)+ | [A-Za-z_]\w* | := | [.(|,=]
    )""",
    re.VERBOSE,
)
_ESCAPE = re.compile(rb"\\(?:[0-7]{3}|x..|u.{4}|U.{8}|.)")
_MAX_ACTION_TOKENS = 100


@dataclass(frozen=True)
class GoTemplate:
    """The source of a Go template, and where it came from. Two are equal if their texts are."""

    text: str
    file: str = field(compare=False)
    """The file that holds the template, as errors name it."""
    first_line: int = field(default=1, compare=False)

    def error(self, line: int, cause: str) -> ModelError:
        """Return the error for a mistake on `line`, counted from 0 at the template's first line."""
        return ModelError(f"{self.file}, line {self.first_line + line}: the Go template {cause}.")

    def mentions(self, name: str) -> bool:
        """Return whether any action uses the field `name`, as in `.Messages` or `$.Messages`."""
        return name in _mentioned_fields(self)


@dataclass(frozen=True)
class Action:
    """The tokens between one `{{` and its `}}`."""

    tokens: list[str]
    line: int


def split(template: GoTemplate) -> Iterator[str | Action]:
    """Yield a template's text and actions in order, without comments or the white space that `{{-` and `-}}` trim."""
    text, at, line, trims = template.text, 0, 0, False
    while opening := _OPENING.search(text, at):
        before = text[at : opening.start()]
        line += before.count("\n")
        before = before.lstrip(_SPACE) if trims else before
        yield before.rstrip(_SPACE) if opening["trim"] else before

        tokens, closing = _read_action(template, opening.end(), line)
        if tokens:
            yield Action(tokens, line)
        at, trims = closing.end(), bool(closing["trim"])
        line += text.count("\n", opening.start(), at)
    yield text[at:].lstrip(_SPACE) if trims else text[at:]


def _read_action(template: GoTemplate, at: int, line: int) -> tuple[list[str], re.Match[str]]:
    """Tokenize the action that starts at `at`, and return its tokens and the match of its `}}`."""
    tokens: list[str] = []
    while not (closing := _CLOSING.match(template.text, at)):
        token = _TOKEN.match(template.text, at)
        if not token:
            rest = template.text[at:].lstrip()[:20]
            raise template.error(line, f"cannot be read at {rest!r}" if rest else "has a `{{` with no `}}`")
        if len(tokens) == _MAX_ACTION_TOKENS:
            raise template.error(line, f"has an action of more than {_MAX_ACTION_TOKENS} words")
        tokens.append(token[1])
        at = token.end()
    return tokens, closing


def unquote(token: str) -> str:
    """Return the text of a Go string literal."""
    if token.startswith("`"):
        return token[1:-1].replace("\r", "")
    try:
        return _ESCAPE.sub(_unescape, token[1:-1].encode()).decode()
    except UnicodeError:
        raise ValueError("spells half of a surrogate pair, or other bytes that are no text") from None


def _unescape(escape: re.Match[bytes]) -> bytes:
    """Return the bytes of an escape. One in octal or with `x` stands for a byte, and not for a character."""
    return escape[0].decode("unicode_escape").encode("utf-8" if escape[0][1] in b"uU" else "latin-1")


@lru_cache(maxsize=1024)
def _mentioned_fields(template: GoTemplate) -> set[str]:
    tokens = (token for part in split(template) if isinstance(part, Action) for token in part.tokens)
    return {name for token in tokens if token[0] in ".$)" for name in token.split(".")[1:]}
