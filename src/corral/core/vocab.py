"""The interface to a model's tokenizer, which each backend implements, and searches of its vocabulary."""

import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corral.core.cancellation import check_cancelled
from corral.core.errors import InvalidRequestError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# llguidance takes a token whose bytes start with this for a special token.
_SPECIAL_PREFIX = b"\xff"
# No decoded text holds a lone surrogate, so no match in the joined vocabulary spans two tokens.
_SEPARATOR = "\ud800"
_WINDOW_CHARACTERS = 4096
_grammar_tokenizer_lock = threading.Lock()


class InfillTokens(NamedTuple):
    """The fill-in-the-middle tokens. One that the model lacks is None.

    `pre`, `suf` and `mid` go before the prefix, the suffix and the middle. `rep` goes before a repository's name, and
    `sep` before a file's.
    """

    pre: int | None
    suf: int | None
    mid: int | None
    rep: int | None
    sep: int | None


class Vocab(ABC):
    """A model's tokenizer and special tokens. Every method is safe to call from any thread."""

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
    """The control tokens, whose names in a text become those tokens only with `parse_special`."""
    user_defined: frozenset[int]
    """The added tokens that are matched in any text, with or without `parse_special`."""
    strip_left: frozenset[int]
    """The tokens that swallow the white space before them."""
    strip_right: frozenset[int]
    """The tokens that swallow the white space after them."""
    ends: frozenset[int]
    """The end-of-generation tokens."""
    suppressed: frozenset[int]
    """The tokens that the model's makers say must never be sampled."""

    @abstractmethod
    def encode(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        """Tokenize text. `add_special` adds BOS and its like, and `parse_special` parses control tokens."""

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """Return a token's bytes, which are often part of a character. A control token gives its name."""

    def pieces(self) -> Iterator[bytes]:
        """Yield the bytes of every token, in order."""
        return map(self.piece, range(self.size))

    @abstractmethod
    def name(self, token: int | None) -> str:
        """Return the text that stands for a special token, or "" for a token that the model lacks."""

    @abstractmethod
    def build_grammar_tokenizer(self, pieces: list[bytes]) -> "LLTokenizer":
        """Build llguidance's tokenizer from the bytes of each token, with no slices."""

    @property
    def for_grammars(self) -> "LLTokenizer":
        """The tokenizer for llguidance. Its special tokens are exactly those whose text is left out of a reply.

        It takes longer to build than a small model does to load, so the first request with a constraint builds it.
        """
        with _grammar_tokenizer_lock:  # Requests that come together must not each build it.
            return self._for_grammars

    @cached_property
    def _for_grammars(self) -> "LLTokenizer":
        special = self.controls | self.ends
        pieces = [
            _SPECIAL_PREFIX + piece if token in special else piece
            for token, piece in enumerate(self.pieces())
        ]
        # llguidance keeps the interpreter's lock while it builds. So that is done in two halves, between which the
        # running replies go on.
        started = time.thread_time()
        plain = self.build_grammar_tokenizer(pieces)
        time.sleep((time.thread_time() - started) / 2)
        return plain.with_slices(plain.general_slices())

    def check(self, tokens: Iterable[int]) -> None:
        """Raise `InvalidRequestError` for an id that is not in the vocabulary."""
        for token in tokens:
            if not 0 <= token < self.size:
                raise InvalidRequestError(
                    f"{token} is not a token of this model, whose ids are 0 to {self.size - 1}."
                )

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenize plain text that continues other text, without the space that SentencePiece puts at the start."""
        if not self._adds_space:
            return self.encode(text)
        return self.encode("\n" + text)[len(self.encode("\n")) :]

    def missing_bos(self, tokens: list[int]) -> list[int]:
        """Return the BOS token if it has to go before `tokens`. Many chat templates have written it already."""
        wanted = tokens[:1] != [self.bos] and (self.adds_bos or not tokens)
        return [self.bos] if wanted and self.bos is not None else []

    def split_at_controls(self, text: str) -> list[str | int]:
        """Split text into runs of plain text and the ids of special tokens, which grammars know only by id."""
        return [self._specials.get(piece, piece) for piece in self._any_special.split(text) if piece]

    def spell(self, text: str) -> Iterator[int]:
        """Tokenize text with one token for each byte, except that a special token's name becomes that token."""
        for piece in self.split_at_controls(text):
            yield from (
                [piece]
                if isinstance(piece, int)
                else (self._byte_tokens.get(byte, 0) for byte in piece.encode())
            )

    @cached_property
    def _specials(self) -> dict[str, int]:
        return {name: token for token in self.controls | self.ends if len(name := self.name(token)) > 1}

    @cached_property
    def _any_special(self) -> "NameFinder":
        return NameFinder(self._specials)

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        pieces = enumerate(self.pieces())
        return {piece[0]: token for token, piece in pieces if len(piece) == 1 and token not in self.controls}

    def decode(self, tokens: list[int]) -> str:
        """Return the text of a whole sequence of tokens, control tokens included."""
        self.check(tokens)
        data = b"".join(map(self.piece, tokens))
        if tokens and tokens[0] not in self.controls and self._adds_space:
            data = data.removeprefix(b" ")
        return data.decode(errors="replace")

    @cached_property
    def _adds_space(self) -> bool:
        return b"".join(map(self.piece, self.encode("a"))) == b" a"


def one_of(names: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that captures any of the names, longest first. With no names, it never matches."""
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class NameFinder:
    """Finds names in a text of any length, as the pattern of `one_of` does.

    A search keeps the interpreter's lock, and with hundreds of names can take a third of a second for each megabyte.
    So this searches a short window at a time.
    """

    def __init__(self, names: Collection[str]) -> None:
        self.pattern, self.longest = one_of(names), max(map(len, names), default=0)

    def matches(self, text: str, start: int = 0) -> Iterator[re.Match[str]]:
        """Yield each match from `start` on."""
        while start < len(text):
            check_cancelled()
            window_end = next_start = start + _WINDOW_CHARACTERS
            for match in self.pattern.finditer(text, start, window_end + self.longest):
                if match.start() < window_end:
                    next_start = max(window_end, match.end())
                    yield match
            start = next_start

    def split(self, text: str) -> list[str]:
        """Split a text, with the names at the odd indexes."""
        pieces, start = [], 0
        for match in self.matches(text):
            pieces += [text[start : match.start()], match[0]]
            start = match.end()
        return [*pieces, text[start:]]


def tokens_containing(vocab: Vocab, text: str, *, any_case: bool = False) -> NDArray[np.intp]:
    """Return the tokens whose text contains `text`, some more than once, with one search of the whole vocabulary."""
    whole, ends = _joined_texts(vocab, any_case)
    matches = re.finditer(re.escape(text.casefold() if any_case else text), whole)
    return ends.searchsorted([match.start() for match in matches], "right")


@lru_cache(maxsize=2)
def _joined_texts(vocab: Vocab, any_case: bool) -> tuple[str, NDArray[np.intp]]:
    """Return the texts of all tokens as one string, and the offset at which each ends."""
    texts = [piece.decode(errors="replace") for piece in vocab.pieces()]
    if any_case:
        texts = [text.casefold() for text in texts]
    return _SEPARATOR.join(texts), np.cumsum([len(text) + 1 for text in texts])
