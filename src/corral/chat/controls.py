"""Keeps control-token text inside a message as text, while the template's own control tokens are parsed.

Before rendering, a mark is put inside each control token's name in the messages, so that it no longer matches.
After rendering, what still matches is the template's. The marks are dropped as the text between is tokenised.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from corral.core.errors import InvalidRequestError
from corral.core.vocab import Vocab, one_of

# Unicode's noncharacters, which are set aside for this kind of use.
_MARKS = [chr(point) for point in range(0xFDD0, 0xFDF0)]
_SPACE = " \t\n\v\f\r"


class SpecialTokenEscaper:
    def __init__(self, vocab: Vocab) -> None:
        self._vocab = vocab
        self._always_matched = {vocab.name(token): token for token in vocab.user_defined}
        # llama.cpp turns some control tokens, such as gpt-oss's <|start|>, into ones that match in all text.
        markers = {
            token for name, token in self._always_matched.items() if re.fullmatch(r"<\|.+>|<.+\|>", name)
        }
        self._tokens = {
            name: token for token in vocab.controls | markers if len(name := vocab.name(token)) > 1
        }
        self._any_name = one_of(self._tokens)
        # Some tokenizers put their leading space after every control token, and some only at the very start.
        sample = min(self._tokens, default="")
        self._controls_open_text = vocab.encode(f"{sample}a", parse_special=True)[1:] == vocab.encode("a")

    def mark_for(self, data: Any) -> str:
        """One that no string in `data` holds, or nothing."""
        strings: list[str] = []
        _map_strings(data, strings.append)
        return next((mark for mark in _MARKS if not any(mark in string for string in strings)), "")

    def marked(self, data: Any, mark: str, names: Iterable[str] = ()) -> Any:
        """`data` with the control tokens' names, or else these `names`, made plain text in every string."""
        any_name = one_of(names) if names else self._any_name
        return _map_strings(data, lambda string: self._mark(string, mark, any_name))

    def encode(self, rendered: str, mark: str) -> list[int]:
        if not mark or mark not in rendered:
            return self._vocab.encode(rendered, parse_special=True)
        parts = self._any_name.split(rendered)
        controls = [self._tokens[name] for name in parts[1::2]]
        tokens = []
        for before, text, after in zip([None, *controls], parts[::2], [*controls, None], strict=True):
            text = text.lstrip(_SPACE) if before in self._vocab.strip_right else text
            text = text.rstrip(_SPACE) if after in self._vocab.strip_left else text
            tokens += self._plain(text, mark, opens=before is None or self._controls_open_text)
            tokens += [] if after is None else [after]
        return tokens

    def _mark(self, text: str, mark: str, any_name: re.Pattern[str]) -> str:
        """Two marks stand where llama.cpp would match the whole name even in plain text."""
        while any_name.search(text):  # Again, since names may overlap.
            if not mark:
                raise InvalidRequestError(
                    "The text holds control tokens and all of U+FDD0 to U+FDEF. Remove either."
                )
            text = any_name.sub(
                lambda name: name[0][0] + mark * (1 + (name[0] in self._always_matched)) + name[0][1:], text
            )
        return text

    def _plain(self, text: str, mark: str, opens: bool) -> list[int]:
        first, *rest = (piece.replace(mark, "") for piece in text.split(2 * mark))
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
