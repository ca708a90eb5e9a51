"""Finds where a text's last tokens came before, since what followed then may follow again."""

from collections import OrderedDict
from itertools import takewhile

from corral.engine.tokens import Tokens, as_tokens

LONGEST_MATCH = 64
_GAP = -1
_RECENT_TOKENS, _RECENT_SCOPES = 32768, 64


def continuation(corpus: Tokens, text: Tokens, count: int) -> tuple[int, list[int]]:
    """The length of the longest match of the end of `text`, and up to `count` tokens after its latest place."""
    haystack, width = corpus.tobytes(), corpus.itemsize
    longest = min(LONGEST_MATCH, len(text))
    matched, end, before = 0, 0, len(haystack) - width
    while (
        matched < longest
        and (found := haystack.rfind(wanted := text[-matched - 1 :].tobytes(), 0, before)) >= 0
    ):
        before = found + len(wanted) - 1
        if found % width == 0:
            matched, end = matched + 1, (found + len(wanted)) // width
            while matched < min(longest, end) and corpus[end - matched - 1] == text[-matched - 1]:
                matched += 1
    # Neither a gap nor the cell of an image is a token.
    return matched, list(takewhile(lambda token: token >= 0, corpus[end : end + count * bool(matched)]))


class RecentOutputs:
    """The latest replies in each scope, end to end."""

    def __init__(self) -> None:
        self._by_scope: OrderedDict[str, Tokens] = OrderedDict()

    def of(self, cache_salt: str) -> Tokens:
        return self._by_scope.get(cache_salt) or as_tokens()

    def add(self, cache_salt: str, tokens: Tokens) -> None:
        self._by_scope[cache_salt] = (self.of(cache_salt) + tokens + as_tokens([_GAP]))[-_RECENT_TOKENS:]
        self._by_scope.move_to_end(cache_salt)
        if len(self._by_scope) > _RECENT_SCOPES:
            self._by_scope.popitem(last=False)
