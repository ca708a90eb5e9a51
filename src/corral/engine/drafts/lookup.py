"""Finds where a text's last tokens came before, since what followed then may follow again."""

from collections import OrderedDict

import numpy as np

from corral.engine.tokens import Tokens, as_tokens

LONGEST_MATCH = 16
_GAP = -1
_RECENT_TOKENS, _RECENT_SCOPES = 32768, 64


def continuation(corpus: Tokens, text: Tokens, count: int) -> tuple[int, list[int]]:
    """The length of the longest match of the end of `text`, and up to `count` tokens after its latest place."""
    seen = np.frombuffer(corpus, np.int32)
    ends = (seen[:-1] == text[-1]).nonzero()[0]
    if not len(ends):
        return 0, []
    matched, longest = 1, min(LONGEST_MATCH, len(text))
    while matched < longest and len(ends) > 1:
        longer = ends[(seen[ends - matched] == text[-1 - matched]) & (ends >= matched)]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    end = int(ends[-1])
    while matched < min(longest, end + 1) and corpus[end - matched] == text[-1 - matched]:
        matched += 1
    following = [*corpus[end + 1 : end + 1 + count], _GAP]
    return matched, following[: following.index(_GAP)]


class RecentOutputs:
    """The latest replies in each scope, end to end."""

    def __init__(self) -> None:
        self._by_scope: OrderedDict[str, Tokens] = OrderedDict()

    def of(self, scope: str) -> Tokens:
        return self._by_scope.get(scope) or as_tokens()

    def add(self, scope: str, tokens: Tokens) -> None:
        self._by_scope[scope] = (self.of(scope) + tokens + as_tokens([_GAP]))[-_RECENT_TOKENS:]
        self._by_scope.move_to_end(scope)
        if len(self._by_scope) > _RECENT_SCOPES:
            self._by_scope.popitem(last=False)
