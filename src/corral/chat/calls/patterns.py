"""The fixed text of a format. In it, white space may be left out, `(text)?` is optional and `$id` is any short id."""

import re
from collections.abc import Callable

_PIECES = re.compile(r"(\(.*?\)\?|\$id|\s)")
_OPTIONAL = re.compile(r"\(.*?\)\?")
_FREE = {"$id": "[A-Za-z0-9]{1,9}", " ": " ?", "\n": r"\n{0,2}"}


def plain(pattern: str) -> str:
    """The usual way to write it."""
    return _OPTIONAL.sub("", pattern).replace("$id", "0" * 9)


def words(pattern: str) -> list[str]:
    """What every way to write it holds, in order."""
    return [word for word in _PIECES.split(pattern)[::2] if word]


def translate(pattern: str, literal: Callable[[str], str], regex: Callable[[str], str]) -> str:
    """Write it in a language that has literals, regular expressions, and `(...)?` with the usual meaning."""
    pieces = []
    for piece in filter(None, _PIECES.split(pattern)):
        if _OPTIONAL.fullmatch(piece):
            pieces.append(f"({translate(piece[1:-2], literal, regex)})?")
        else:
            pieces.append(regex(_FREE[piece]) if piece in _FREE else literal(piece))
    return "".join(pieces)
