"""Keeps control-token text inside a message as text, while the template's own control tokens are parsed.

Before rendering, a mark is put inside each control token's name in the messages, so that it no longer matches.
After rendering, what still matches is the template's. The marks are dropped as the text between is tokenised.
"""

import re
from collections.abc import Callable
from typing import Any

from corral.core.errors import InvalidRequestError
from corral.llama.vocab import Vocab, one_of

# Unicode's noncharacters, which are set aside for this kind of use.
_MARKS = [chr(point) for point in range(0xFDD0, 0xFDF0)]
_SPACE = " \t\n\v\f\r"


class ControlText:
    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        # llama.cpp turns some role markers, such as gpt-oss's <|start|>, into tokens that match in all text.
        markers = {token for token in vocab.user_defined if re.fullmatch(r"<\|.+\|>", vocab.name(token))}
        self._tokens = {
            name: token for token in vocab.controls | markers if len(name := vocab.name(token)) > 1
        }
        self._any_name = one_of(self._tokens)
        self._any_marker = one_of(map(vocab.name, markers))
        # Some tokenizers put their leading space after every control token, and some only at the very start.
        sample = min(self._tokens, default="")
        self._controls_open_text = vocab.encode(f"{sample}a", parse_special=True)[1:] == vocab.encode("a")

    def marked(self, data: Any) -> tuple[Any, str]:
        """`data` with every string in it made plain text, and the mark that this took, if it took one."""
        strings: list[str] = []
        _map_strings(data, strings.append)
        if not any(map(self._any_name.search, strings)):
            return data, ""
        mark = next((mark for mark in _MARKS if not any(mark in string for string in strings)), None)
        if mark is None:
            raise InvalidRequestError(
                "The text holds control tokens and all of U+FDD0 to U+FDEF. Remove either."
            )
        return _map_strings(data, lambda string: self._mark(string, mark)), mark

    def encode(self, rendered: str, mark: str) -> list[int]:
        if not mark:
            return self._vocab.encode(rendered, parse_special=True)
        parts = self._any_name.split(rendered)
        controls = [self._tokens[name] for name in parts[1::2]]
        tokens = []
        for before, text, after in zip([None, *controls], parts[::2], [*controls, None], strict=True):
            text = text.lstrip(_SPACE) if before in self._vocab.strip_right else text
            text = text.rstrip(_SPACE) if after in self._vocab.strip_left else text
            tokens += self._plain(text.replace(mark, ""), opens=before is None or self._controls_open_text)
            tokens += [] if after is None else [after]
        return tokens

    def _mark(self, text: str, mark: str) -> str:
        count = 1
        while count:  # Again, since names may overlap.
            text, count = self._any_name.subn(lambda name: name[0][0] + mark + name[0][1:], text)
        return text

    def _plain(self, text: str, opens: bool) -> list[int]:
        """Tokenise in pieces that are cut inside each marker, since llama.cpp would match a whole one."""
        cuts = [match.start() + 1 for match in self._any_marker.finditer(text)]
        first, *rest = (text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))
        tokens = self._vocab.encode(first) if opens else self._vocab.encode_continuation(first)
        return tokens + [token for piece in rest for token in self._vocab.encode_continuation(piece)]


def _map_strings(data: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(data, str):
        return change(data)
    if isinstance(data, dict):
        return {_map_strings(key, change): _map_strings(value, change) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_map_strings(item, change) for item in data]
    return data
