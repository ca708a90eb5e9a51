"""The tokenizer of a transformers model."""

import threading
from functools import cached_property
from typing import Any

from llguidance import LLTokenizer, TokenizerWrapper
from llguidance.hf import from_tokenizer

from corral.core.cancellation import check_cancelled
from corral.core.vocab import InfillTokens, Vocab

# The usual names of each of the InfillTokens, in the order of its fields.
_INFILL_NAMES = (
    ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>"),
    ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>"),
    ("<|fim_middle|>", "<fim_middle>", "<fim-middle>"),
    ("<|repo_name|>", "<repo_name>", "<reponame>"),
    ("<|file_sep|>", "<file_sep>"),
)
# [CLS] first [SEP] second [SEP]
_WORDPIECE_PAIR_TOKENS = 3


class TransformersVocab(Vocab):
    """A `Vocab` on a transformers tokenizer."""

    def __init__(self, tokenizer: Any, size: int, generation: Any) -> None:
        """`size` is the model's vocabulary size, often padded. `generation` is its generation config, if any."""
        self._tokenizer, self.size = tokenizer, size
        self._lock = threading.Lock()
        """Guards `encode`, because a call changes the tokenizer's state."""
        self._names: list[str | None] = tokenizer.convert_ids_to_tokens(range(min(size, len(tokenizer))))
        self._find_special_tokens(generation)
        self._find_added_tokens()

    def _find_special_tokens(self, generation: Any) -> None:
        tokenizer = self._tokenizer
        added = {token: one for token, one in tokenizer.added_tokens_decoder.items() if token < self.size}
        self.controls = frozenset(token for token, one in added.items() if one.special)
        self.user_defined = frozenset(added) - self.controls
        self.strip_left = frozenset(token for token, one in added.items() if one.lstrip)
        self.strip_right = frozenset(token for token, one in added.items() if one.rstrip)
        self.ends = self._valid_ids(tokenizer.eos_token_id, getattr(generation, "eos_token_id", None))
        padding = frozenset(range(len(self._names), self.size))
        self.suppressed = padding | self._valid_ids(getattr(generation, "suppress_tokens", None))
        by_name = {one.content: token for token, one in added.items()}
        self.infill = InfillTokens(
            *(next((by_name[name] for name in names if name in by_name), None) for names in _INFILL_NAMES)
        )

    def _valid_ids(self, *given: int | list[int] | None) -> frozenset[int]:
        """Collect the ids that the model has, from config values that are each an id, a list or None."""
        lists = ([one] if isinstance(one, int) else one or [] for one in given)
        return frozenset(token for tokens in lists for token in tokens if 0 <= token < self.size)

    def _find_added_tokens(self) -> None:
        """Find the tokens that the tokenizer adds around a text and around a pair of texts."""
        tokenizer = self._tokenizer
        self.bos = tokenizer.cls_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self.eos, self.sep = tokenizer.eos_token_id, tokenizer.sep_token_id
        framed = self.encode("a", add_special=True)
        self.adds_bos, self.adds_eos = framed[:1] == [self.bos], framed[-1:] == [self.eos]
        around_pair = tokenizer.num_special_tokens_to_add(pair=True)
        self.is_wordpiece = self.sep is not None and around_pair == _WORDPIECE_PAIR_TOKENS
        self.adds_sep = self.sep is not None and around_pair > _WORDPIECE_PAIR_TOKENS

    def encode(self, text: str, *, add_special: bool = False, parse_special: bool = False) -> list[int]:
        check_cancelled()
        with self._lock:
            tokens: list[int] = self._tokenizer.encode(
                text, add_special_tokens=add_special, split_special_tokens=not parse_special, verbose=False
            )
        self.check(tokens)  # A tokenizer may have more tokens than its model.
        return tokens

    def name(self, token: int | None) -> str:
        return "" if token is None or token >= len(self._names) else self._names[token] or ""

    def piece(self, token: int) -> bytes:
        return self._pieces[token]

    @cached_property
    def _pieces(self) -> list[bytes]:
        """The bytes of each token. transformers decodes only to text, which loses any part of a character."""
        try:
            exact = from_tokenizer(self._tokenizer, eos_token=0, slices=[])
        except ValueError:  # llguidance cannot read WordPiece, or a tokenizer written in Python.
            pieces = [self._decode_piece(name) for name in self._names]
        else:
            pieces = [exact.decode_bytes([token]) for token in range(len(self._names))]
        for token in self.controls | self.user_defined:
            pieces[token] = self.name(token).encode()
        return pieces + [b""] * (self.size - len(pieces))

    def _decode_piece(self, name: str | bytes | None) -> bytes:
        """Decode one token after another one, so that its leading space is kept."""
        if not isinstance(name, str):
            return name or b""
        text: str = self._tokenizer.convert_tokens_to_string(["a", name])
        return text.removeprefix("a").encode()

    def build_grammar_tokenizer(self, pieces: list[bytes]) -> LLTokenizer:
        ends = sorted(self.ends) or [0]
        return LLTokenizer(
            TokenizerWrapper(_GrammarTokenizer(self, pieces, ends[0])), eos_token=ends, slices=[]
        )


class _GrammarTokenizer:
    """The interface that llguidance's `TokenizerWrapper` expects of a tokenizer."""

    def __init__(self, vocab: Vocab, pieces: list[bytes], end: int) -> None:
        self._vocab = vocab
        self.tokens, self.bos_token_id, self.eos_token_id = pieces, vocab.bos, end

    def __call__(self, text: str) -> list[int]:
        # llguidance tries bytes first, and on an error goes on with text.
        if not isinstance(text, str):
            raise TypeError
        return self._vocab.encode_continuation(text)
