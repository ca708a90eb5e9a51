"""N-gram drafts (prompt lookup): where a text's last tokens occurred before, what followed may follow again."""

from collections import OrderedDict
from itertools import takewhile

import numpy as np

from corral.engine.tokens import Tokens, as_tokens

MAX_MATCH_TOKENS = 64
_SEPARATOR = -1
# How many tokens of recent replies are kept at least for each cache salt, and for how many salts.
_RECENT_TOKENS, _MAX_RECENT_SALTS = 32768, 64
# This many of a corpus's last tokens are searched for a match of any length, and the rest through a hash table.
_SEARCHED_TOKENS = 2048
# The table has the n-grams of these lengths, each twice the one before.
_ORDERS = (2, 4, 8, 16)
# In a table of at most this many entries, a very long corpus loses some of its oldest n-grams.
_MAX_TABLE_BITS = 18
# One look-up adds at most this many tokens to the table, so that a long prompt holds up no step.
_MAX_INDEXED_TOKENS = 8192
# The base of the polynomial hash. Since it is 2**32 over the golden ratio, it also spreads hashes over the table.
_BASE, _MODULUS = 0x9E3779B1, 2**32


def table_bytes(corpus_tokens: int) -> int:
    """Return the memory that an `NgramIndex` takes for a corpus of this length."""
    return np.int32().itemsize << _table_bits(corpus_tokens) if corpus_tokens > _SEARCHED_TOKENS else 0


def _table_bits(corpus_tokens: int) -> int:
    return min((len(_ORDERS) * corpus_tokens).bit_length(), _MAX_TABLE_BITS)


class NgramIndex:
    """Finds continuations in a corpus, in a time that does not grow with its length.

    The corpus may grow or be cut between calls. The table only suggests places, and each is checked.
    """

    def __init__(self, corpus: Tokens) -> None:
        self.corpus = corpus
        self._ends = np.zeros(0, np.int32)
        """By the top bits of an n-gram's hash, where its latest occurrence ends."""
        self._shift = 32
        self._indexed = 0
        """The length of the start of the corpus that is in the table."""

    def find_continuation(self, text: Tokens, count: int) -> tuple[int, list[int]]:
        """Find the longest suffix of `text` that occurs in the corpus with a token after it.

        Return the suffix's length, and up to `count` tokens that follow its latest occurrence.
        """
        corpus, suffix = self.corpus, text[-MAX_MATCH_TOKENS:]
        matched, end = self._search_last_tokens(suffix)
        if len(corpus) > _SEARCHED_TOKENS and matched < len(suffix):
            self._extend_table()
            for suggested in self._suggest(suffix):
                if (length := self._match_length(suffix, suggested)) > matched:
                    matched, end = length, suggested
        if not matched:
            return 0, []
        # A negative number is a separator or a cell of an image, and cannot be drafted.
        return matched, list(takewhile(lambda token: token >= 0, corpus[end : end + count]))

    def _search_last_tokens(self, suffix: Tokens) -> tuple[int, int]:
        """Return the length and the end of the best match among the last tokens."""
        start, width = max(len(self.corpus) - _SEARCHED_TOKENS, 0), suffix.itemsize
        haystack = self.corpus[start:].tobytes()
        matched, end, search_end = 0, 0, len(haystack) - width
        while matched < len(suffix):
            needle = suffix[-matched - 1 :].tobytes()
            found = haystack.rfind(needle, 0, search_end)
            if found < 0:
                break
            search_end = found + len(needle) - 1
            if found % width == 0:  # Otherwise the bytes matched across token boundaries.
                end = start + (found + len(needle)) // width
                matched = self._match_length(suffix, end, known=matched + 1)
        return matched, end

    def _match_length(self, suffix: Tokens, end: int, known: int = 0) -> int:
        corpus, longest = self.corpus, min(len(suffix), end)
        while known < longest and corpus[end - known - 1] == suffix[-known - 1]:
            known += 1
        return known

    def _suggest(self, suffix: Tokens) -> set[int]:
        """Return the places where the table has the n-grams that end `suffix`."""
        ends, value, power = set(), 0, _BASE
        for order, token in enumerate(reversed(suffix[-_ORDERS[-1] :]), 1):
            value, power = value + token * power, power * _BASE % _MODULUS
            if order in _ORDERS and (end := self._ends.item(value % _MODULUS >> self._shift)) < len(
                self.corpus
            ):
                ends.add(end)
        return ends

    def _extend_table(self) -> None:
        """Add tokens to the table, if some are in neither it nor the part that is searched."""
        length = len(self.corpus)
        if len(self._ends) < 2 ** (bits := _table_bits(length)):
            self._ends, self._shift, self._indexed = np.zeros(2**bits, np.int32), 32 - bits, 0
        if length - self._indexed < _SEARCHED_TOKENS - _ORDERS[-1]:
            return
        start = max(self._indexed - _ORDERS[-1], 0)
        self._indexed = end = min(self._indexed + _MAX_INDEXED_TOKENS, length - 1)
        hashes = np.frombuffer(self.corpus[start:end], np.uint32) * np.uint32(_BASE)
        for order in _ORDERS:
            half = order // 2
            hashes = hashes[half:] + hashes[:-half] * np.uint32(pow(_BASE, half, _MODULUS))
            self._ends[hashes >> self._shift] = np.arange(start + order, end + 1)


class RecentOutputs:
    """The latest replies under each cache salt, concatenated into one corpus."""

    def __init__(self) -> None:
        self._by_salt: OrderedDict[str, NgramIndex] = OrderedDict()

    def get(self, cache_salt: str) -> NgramIndex | None:
        return self._by_salt.get(cache_salt)

    def add(self, cache_salt: str, tokens: Tokens) -> None:
        index = self._by_salt.pop(cache_salt, None) or NgramIndex(as_tokens())
        index.corpus += tokens + as_tokens([_SEPARATOR])
        if len(index.corpus) >= 2 * _RECENT_TOKENS:
            index = NgramIndex(index.corpus[-_RECENT_TOKENS:])
        self._by_salt[cache_salt] = index
        if len(self._by_salt) > _MAX_RECENT_SALTS:
            self._by_salt.popitem(last=False)
