"""The tokenizer of a GGUF model."""

import ctypes
import re
import unicodedata
from collections.abc import Collection, Iterator
from functools import cached_property

import llama_cpp
import numpy as np
from llguidance import LLTokenizer

from corral.core.cancellation import check_cancelled
from corral.core.vocab import InfillTokens, NameFinder, Vocab

# A text of _LONG_CHARACTERS or more is tokenized in pieces, which are cut after at least _PIECE_CHARACTERS.
_LONG_CHARACTERS = 32_768
_PIECE_CHARACTERS = 4096
_USUAL_TOKEN_BYTES = 64
_PART_CHARACTERS, _LONGEST_PART_CHARACTERS = 2**18, 2**20
_WORD_END = re.compile("[a-z] ")


class LlamaVocab(Vocab):
    """A `Vocab` on libllama's `llama_vocab`."""

    def __init__(self, handle: llama_cpp.llama_vocab_p, *, composes: bool) -> None:
        """With `composes`, text is normalized to Unicode's NFC first, which llama.cpp's BPE does not do."""
        self._composes = composes
        self._handle = handle
        self._pieces: dict[int, bytes] = {}
        self._splitters: dict[bool, TextSplitter] = {}
        self.size = llama_cpp.llama_vocab_n_tokens(handle)
        self.bos = _optional(llama_cpp.llama_vocab_bos(handle))
        self.eos = _optional(llama_cpp.llama_vocab_eos(handle))
        self.sep = _optional(llama_cpp.llama_vocab_sep(handle))
        infill = (getattr(llama_cpp, f"llama_vocab_fim_{name}")(handle) for name in InfillTokens._fields)
        self.infill = InfillTokens(*map(_optional, infill))
        self.adds_bos = llama_cpp.llama_vocab_get_add_bos(handle)
        self.adds_eos = llama_cpp.llama_vocab_get_add_eos(handle)
        self.adds_sep = llama_cpp.llama_vocab_get_add_sep(handle)
        self.is_wordpiece = llama_cpp.llama_vocab_type(handle) == llama_cpp.LLAMA_VOCAB_TYPE_WPM
        self._attributes = np.array(
            [llama_cpp.llama_vocab_get_attr(handle, token) for token in range(self.size)], np.int32
        )
        self.controls = self._tokens_with(
            llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        )
        self.user_defined = self._tokens_with(llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED)
        self.strip_left = self._tokens_with(llama_cpp.LLAMA_TOKEN_ATTR_LSTRIP)
        self.strip_right = self._tokens_with(llama_cpp.LLAMA_TOKEN_ATTR_RSTRIP)
        self.ends = frozenset(
            token for token in range(self.size) if llama_cpp.llama_vocab_is_eog(handle, token)
        )
        count = ctypes.c_int32()
        suppressed = llama_cpp.llama_vocab_get_suppress_tokens(handle, ctypes.byref(count))
        self.suppressed = frozenset(suppressed[index] for index in range(count.value))

    def _tokens_with(self, attribute: int) -> frozenset[int]:
        return frozenset(np.flatnonzero(self._attributes & attribute).tolist())

    def encode(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        text = unicodedata.normalize("NFC", text) if self._composes else text
        if len(text) < _LONG_CHARACTERS:
            return self._tokenize(text, add_special, parse_special)
        tokens: list[int] = []
        for piece in self._splitter(parse_special).pieces(text):
            for lead, part in self._parts(piece):
                skipped = len(self._tokenize(lead, False, False)) if lead else 0
                tokens += self._tokenize(lead + part, False, parse_special)[skipped:]
        added = self._tokenize("", add_special, False)  # BOS and EOS, as far as the model adds them.
        leading = 1 if self.adds_bos or self.is_wordpiece else 0
        return added[:leading] + tokens + added[leading:]

    def _parts(self, text: str) -> Iterator[tuple[str, str]]:
        """Cut a huge text at the ends of words, since libllama's tokenizer takes many times its input in memory.

        That changes no token. Only a run of a million characters without such a place is cut anywhere, which may.
        Each part comes with a lead, so that the tokenizer does not take the part for the start of a text.
        """
        lead, start = "", 0
        while len(text) - start > _PART_CHARACTERS:
            latest = start + _LONGEST_PART_CHARACTERS
            if self._breaks_after_words and (
                word := _WORD_END.search(text, start + _PART_CHARACTERS, latest)
            ):
                end = word.start() + 1
            elif (end := latest) >= len(text):
                break
            yield lead, text[start:end]
            lead, start = "a" if text[end].isspace() else "\n", end
        yield lead, text[start:]

    @cached_property
    def _breaks_after_words(self) -> bool:
        """Whether no token reaches across the end of a word, which is so for all but a few vocabularies."""
        texts = (piece.decode(errors="replace") for piece in self.pieces())
        return not any(map(_WORD_END.search, texts))

    def _splitter(self, parse_special: bool) -> "TextSplitter":
        """Return the splitter for long texts, which is built on first use."""
        if parse_special not in self._splitters:
            # A token of both kinds counts as a control token.
            special = (
                self.user_defined | self.controls if parse_special else self.user_defined - self.controls
            )
            names = [*map(self.name, special)]
            # Some tokens swallow the white space beside them, which may be part of another's name.
            spaced = [
                name for name in names if name != name.strip() and (self.strip_left or self.strip_right)
            ]
            self._splitters[parse_special] = TextSplitter(names, {*map(self.name, self.strip_left), *spaced})
        return self._splitters[parse_special]

    def _tokenize(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        check_cancelled()
        data = text.encode()
        capacity = len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * capacity)()
            count = llama_cpp.llama_tokenize(
                self._handle, data, len(data), tokens, capacity, add_special, parse_special
            )
            if count >= 0:
                return list(tokens[:count])
            capacity = -count

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self.check([token])
            size = -llama_cpp.llama_token_to_piece(self._handle, token, b"", 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            llama_cpp.llama_token_to_piece(self._handle, token, buffer, size, 0, True)
            self._pieces[token] = buffer.raw
        return self._pieces[token]

    def pieces(self) -> Iterator[bytes]:
        buffer = ctypes.create_string_buffer(_USUAL_TOKEN_BYTES)
        for token in range(self.size):
            size = llama_cpp.llama_token_to_piece(self._handle, token, buffer, _USUAL_TOKEN_BYTES, 0, True)
            yield buffer.raw[:size] if size >= 0 else self.piece(token)

    def name(self, token: int | None) -> str:
        if token is None:
            return ""
        self.check([token])
        return bytes(llama_cpp.llama_vocab_get_text(self._handle, token)).decode(errors="replace")

    def build_grammar_tokenizer(self, pieces: list[bytes]) -> LLTokenizer:
        """Build llguidance's tokenizer in the way that `llguidance.llamacpp` does."""
        tokenizer: LLTokenizer = LLTokenizer.from_llamacpp(  # type: ignore[attr-defined]
            tokens=pieces,
            vocab_ptr=self._handle,
            tokenize_fptr=ctypes.cast(llama_cpp.llama_cpp._lib.llama_tokenize, ctypes.c_void_p).value,
            eos_token=sorted(self.ends) or self.eos,
            slices=[],
        )
        return tokenizer


class TextSplitter:
    """Splits a long text where that cannot change its tokens: just before a special token's name.

    llama.cpp's `tokenizer_st_partition` walks a list from its start for each such name, so on a whole text its
    time is quadratic in their number.
    """

    def __init__(self, names: Collection[str], unsafe: Collection[str]) -> None:
        """`names` are all that llama.cpp will look for. The text is never split before one of `unsafe`."""
        self._any_name, self._unsafe = NameFinder([*filter(None, names)]), unsafe

    def pieces(self, text: str) -> Iterator[str]:
        start, at = 0, _PIECE_CHARACTERS
        while name := next(self._any_name.matches(text, at), None):
            at = name.end()
            if name[0] not in self._unsafe and not any(self._is_spanned(text, edge) for edge in name.span()):
                yield text[start : name.start()]
                start, at = name.start(), name.start() + _PIECE_CHARACTERS
        yield text[start:]

    def _is_spanned(self, text: str, edge: int) -> bool:
        """Whether a name crosses `edge`. Where names overlap, the text around them decides which one wins."""
        starts = range(max(edge - self._any_name.longest, 0), edge)
        names = (self._any_name.pattern.match(text, start) for start in starts)
        return any(name and name.end() > edge for name in names)


def _optional(token: int) -> int | None:
    """Turn libllama's `LLAMA_TOKEN_NULL` into None."""
    return None if token < 0 else token
