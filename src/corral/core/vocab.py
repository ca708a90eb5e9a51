"""A model's tokenizer, whichever backend has it. Every method is safe from any thread."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corral.core.errors import InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLTokenizer


class InfillTokens(NamedTuple):
    """Before the prefix, the suffix and the middle; before a repository's name, and before a file's."""

    pre: int | None
    suf: int | None
    mid: int | None
    rep: int | None
    sep: int | None


class Vocab(ABC):
    size: int
    bos: int | None
    eos: int | None
    sep: int | None
    infill: InfillTokens
    adds_bos: bool
    adds_eos: bool
    adds_sep: bool
    is_wordpiece: bool
    controls: frozenset[int]
    """Tokens that text holds only where control tokens are parsed."""
    user_defined: frozenset[int]
    """Tokens that are matched in all text."""
    strip_left: frozenset[int]
    strip_right: frozenset[int]
    ends: frozenset[int]
    """Tokens that end a reply."""
    suppressed: frozenset[int]
    """Tokens that the model's makers say must never be picked."""

    @abstractmethod
    def encode(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]: ...

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """The bytes of one token, often part of a character. A control token gives its name."""

    @abstractmethod
    def name(self, token: int | None) -> str:
        """How text spells a special token; nothing, for one that the model lacks."""

    @abstractmethod
    def _grammar_tokenizer(self, pieces: list[bytes]) -> "LLTokenizer": ...

    @cached_property
    def for_grammars(self) -> "LLTokenizer":
        """A token is special to it exactly where the token's text is left out of a reply."""
        special = self.controls | self.ends
        return self._grammar_tokenizer(
            [b"\xff" * (token in special) + self.piece(token) for token in range(self.size)]
        )

    def check(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.size:
                raise InvalidRequestError(
                    f"{token} is not a token of this model, whose ids are 0 to {self.size - 1}."
                )

    def encode_continuation(self, text: str) -> list[int]:
        """Plain text, without the space that SentencePiece tokenizers put before the start of one."""
        if not self._adds_space:
            return self.encode(text)
        return self.encode("\n" + text)[len(self.encode("\n")) :]

    def opening_for(self, tokens: list[int]) -> list[int]:
        """The token that the model expects before these, unless it is there, as it is after many templates."""
        wanted = tokens[:1] != [self.bos] and (self.adds_bos or not tokens)
        return [self.bos] if wanted and self.bos is not None else []

    def split_at_controls(self, text: str) -> list[str | int]:
        """Its runs of text, and the ids of the tokens between them that grammars know only by id."""
        return [self._specials.get(piece, piece) for piece in self._any_special.split(text) if piece]

    def spell(self, text: str) -> Iterator[int]:
        """A token for each byte, and for each control token's name."""
        for piece in self.split_at_controls(text):
            yield from (
                [piece] if isinstance(piece, int) else (self._bytes.get(byte, 0) for byte in piece.encode())
            )

    @cached_property
    def _specials(self) -> dict[str, int]:
        return {name: token for token in self.controls | self.ends if len(name := self.name(token)) > 1}

    @cached_property
    def _any_special(self) -> re.Pattern[str]:
        return one_of(self._specials)

    @cached_property
    def _bytes(self) -> dict[int, int]:
        ordinary = (token for token in range(self.size) if token not in self.controls)
        return {piece[0]: token for token in ordinary if len(piece := self.piece(token)) == 1}

    def decode(self, tokens: list[int]) -> str:
        """The text of whole `tokens`, control tokens included."""
        self.check(tokens)
        data = b"".join(map(self.piece, tokens))
        if tokens and tokens[0] not in self.controls and self._adds_space:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    @cached_property
    def _adds_space(self) -> bool:
        return b"".join(map(self.piece, self.encode("a"))) == b" a"


def one_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


# MERGED: Finds tokens by their text, with one search through the whole vocabulary.


# No text that was decoded holds a lone surrogate, so no match spans two tokens.
_BETWEEN = "\ud800"


def tokens_containing(vocab: Vocab, text: str, *, any_case: bool = False) -> NDArray[np.intp]:
    """The tokens whose text holds `text`; some more than once."""
    whole, ends = _joined(vocab, any_case)
    matches = re.finditer(re.escape(text.casefold() if any_case else text), whole)
    return ends.searchsorted([match.start() for match in matches], "right")


@lru_cache(maxsize=2)
def _joined(vocab: Vocab, any_case: bool) -> tuple[str, NDArray[np.intp]]:
    texts = [vocab.piece(token).decode(errors="replace") for token in range(vocab.size)]
    if any_case:
        texts = [text.casefold() for text in texts]
    return _BETWEEN.join(texts), np.cumsum([len(text) + 1 for text in texts])
