"""A model's tokenizer. Every method is safe from any thread."""

import ctypes
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import llama_cpp
from llguidance import LLTokenizer

from corral.core.errors import InvalidRequestError


class InfillTokens(NamedTuple):
    """Before the prefix, the suffix and the middle; before a repository's name, and before a file's."""

    pre: int | None
    suf: int | None
    mid: int | None
    rep: int | None
    sep: int | None


class Vocab:
    def __init__(self, handle: llama_cpp.llama_vocab_p, *, composes: bool) -> None:
        """`composes`: the model expects Unicode's NFC, which llama.cpp's BPE does not apply."""
        self._composes = composes
        self._handle = handle
        self._pieces: dict[int, bytes] = {}
        self.size: int = llama_cpp.llama_vocab_n_tokens(handle)
        self.bos = _optional(llama_cpp.llama_vocab_bos(handle))
        self.eos = _optional(llama_cpp.llama_vocab_eos(handle))
        self.sep = _optional(llama_cpp.llama_vocab_sep(handle))
        self.infill = InfillTokens(
            *(
                _optional(getattr(llama_cpp, f"llama_vocab_fim_{name}")(handle))
                for name in InfillTokens._fields
            )
        )
        self.adds_bos: bool = llama_cpp.llama_vocab_get_add_bos(handle)
        self.adds_eos: bool = llama_cpp.llama_vocab_get_add_eos(handle)
        self.adds_sep: bool = llama_cpp.llama_vocab_get_add_sep(handle)
        self.is_wordpiece: bool = llama_cpp.llama_vocab_type(handle) == llama_cpp.LLAMA_VOCAB_TYPE_WPM
        self._attributes = [llama_cpp.llama_vocab_get_attr(handle, token) for token in range(self.size)]
        self.controls = self._having(llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN)
        """Tokens that text holds only where control tokens are parsed."""
        self.user_defined = self._having(llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)
        """Tokens that are matched in all text."""
        self.strip_left = self._having(llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP)
        self.strip_right = self._having(llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP)
        self.ends = frozenset(
            token for token in range(self.size) if llama_cpp.llama_vocab_is_eog(handle, token)
        )
        """Tokens that end a reply."""
        count = ctypes.c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(handle, ctypes.byref(count))
        self.suppressed = frozenset(suppressed[index] for index in range(count.value))
        """Tokens that the model's makers say must never be picked."""

    def _having(self, attribute: int) -> frozenset[int]:
        return frozenset(token for token, attributes in enumerate(self._attributes) if attributes & attribute)

    def check(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.size:
                raise InvalidRequestError(
                    f"{token} is not a token of this model, whose ids are 0 to {self.size - 1}."
                )

    def encode(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        data = (unicodedata.normalize("NFC", text) if self._composes else text).encode()
        room = len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(
                self._handle, data, len(data), tokens, room, add_special, parse_special
            )
            if count >= 0:
                return list(tokens[:count])
            room = -count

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

    def piece(self, token: int) -> bytes:
        """The bytes of one token, often part of a character. A control token gives its name."""
        if token not in self._pieces:
            self.check([token])
            size = -llama_cpp.llama_token_to_piece(self._handle, token, b"", 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            llama_cpp.llama_token_to_piece(self._handle, token, buffer, size, 0, True)
            self._pieces[token] = buffer.raw
        return self._pieces[token]

    def name(self, token: int | None) -> str:
        """How text spells a special token; nothing, for one that the model lacks."""
        if token is None:
            return ""
        self.check([token])
        return bytes(llama_cpp.llama_vocab_get_text(self._handle, token)).decode(errors="replace")

    @cached_property
    def for_grammars(self) -> LLTokenizer:
        """As `llguidance.llamacpp` builds it, but special exactly where a token's text is left out of a reply."""
        special = self.controls | self.ends
        tokenizer: LLTokenizer = LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
            tokens=[b"\xff" * (token in special) + self.piece(token) for token in range(self.size)],
            vocab_ptr=self._handle,
            tokenize_fptr=ctypes.cast(llama_cpp.llama_cpp._lib.llama_tokenize, ctypes.c_void_p).value,
            eos_token=sorted(self.ends) or self.eos,
            slices=None,
        )
        return tokenizer


def one_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _optional(token: int) -> int | None:
    return None if token < 0 else token
