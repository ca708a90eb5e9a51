"""N-gram drafts (prompt lookup): where a text's last tokens occurred before, what followed may follow again."""

from collections import OrderedDict
from itertools import takewhile

from corral.engine.tokens import Tokens, as_tokens

MAX_MATCH_TOKENS = 64
_SEPARATOR = -1
# How many tokens of recent replies are kept for each cache salt, and for how many salts.
_MAX_RECENT_TOKENS, _MAX_RECENT_SALTS = 32768, 64


def find_continuation(corpus: Tokens, text: Tokens, count: int) -> tuple[int, list[int]]:
    """Find the longest suffix of `text` that occurs in `corpus` with a token after it.

    Return the suffix's length, and up to `count` tokens that follow its latest occurrence.
    """
    haystack, width = corpus.tobytes(), corpus.itemsize
    longest = min(MAX_MATCH_TOKENS, len(text))
    matched, end, search_end = 0, 0, len(haystack) - width
    while matched < longest:
        needle = text[-matched - 1 :].tobytes()
        found = haystack.rfind(needle, 0, search_end)
        if found < 0:
            break
        search_end = found + len(needle) - 1
        if found % width == 0:  # Otherwise the bytes matched across token boundaries.
            matched, end = matched + 1, (found + len(needle)) // width
            while matched < min(longest, end) and corpus[end - matched - 1] == text[-matched - 1]:
                matched += 1
    if not matched:
        return 0, []
    # A negative number is a separator or a cell of an image, and cannot be drafted.
    return matched, list(takewhile(lambda token: token >= 0, corpus[end : end + count]))


class RecentOutputs:
    """The latest replies under each cache salt, concatenated into a corpus for `find_continuation`."""

    def __init__(self) -> None:
        self._by_salt: OrderedDict[str, Tokens] = OrderedDict()

    def get(self, cache_salt: str) -> Tokens:
        return self._by_salt.get(cache_salt) or as_tokens()

    def add(self, cache_salt: str, tokens: Tokens) -> None:
        corpus = self.get(cache_salt) + tokens + as_tokens([_SEPARATOR])
        self._by_salt[cache_salt] = corpus[-_MAX_RECENT_TOKENS:]
        self._by_salt.move_to_end(cache_salt)
        if len(self._by_salt) > _MAX_RECENT_SALTS:
            self._by_salt.popitem(last=False)
