"""Learns how often draft tokens are accepted, for each source of drafts."""

from collections import defaultdict
from enum import IntEnum, auto

from corral.engine.spec_decode.ngram import MAX_MATCH_TOKENS

# The bucket of each match length. Matches of about equal length share an acceptance rate.
_BUCKETS = [
    max(start for start in (0, 1, 2, 3, 4, 6, 8, 12, 16, 32, 64) if start <= length)
    for length in range(MAX_MATCH_TOKENS + 1)
]
# The number of observations that a prior acceptance rate counts for.
_PRIOR_WEIGHT = 6
# The factor by which each observation discounts the earlier ones.
_DECAY = 0.99


class DraftSource(IntEnum):
    """Where draft tokens come from."""

    OWN = auto()
    """An n-gram match in the request's prompt and its reply so far."""
    RECENT = auto()
    """An n-gram match in recent replies with the same cache salt."""
    PREDICTION = auto()
    """An n-gram match in the predicted output that the request supplied."""
    MODEL = auto()
    """The draft model, or the model's own head for multi-token prediction."""


class AcceptanceStats:
    """The acceptance rate of draft tokens, by their source and the length of the match that they extend.

    A completion's stats start from the engine's, which are their `prior` and learn from them too.
    """

    def __init__(self, prior: "AcceptanceStats | None" = None) -> None:
        self._prior = prior
        self._accepted: defaultdict[tuple[DraftSource, int], float] = defaultdict(float)
        self._drafted: defaultdict[tuple[DraftSource, int], float] = defaultdict(float)

    def rate(self, source: DraftSource, matched: int) -> float:
        """Estimate the chance that a draft token is accepted, given that those before it were."""
        key = source, _BUCKETS[min(matched, MAX_MATCH_TOKENS)]
        prior = self._prior.rate(source, matched) if self._prior else _initial_rate(*key)
        return (self._accepted[key] + _PRIOR_WEIGHT * prior) / (self._drafted[key] + _PRIOR_WEIGHT)

    def record(self, source: DraftSource, matched: int, *, accepted: bool) -> None:
        key = source, _BUCKETS[min(matched, MAX_MATCH_TOKENS)]
        self._accepted[key] = self._accepted[key] * _DECAY + (1 if accepted else 0)
        self._drafted[key] = self._drafted[key] * _DECAY + 1
        if self._prior:
            self._prior.record(source, matched, accepted=accepted)

    def decay(self, source: DraftSource) -> None:
        """Discount the evidence about a source that is not being used, so that it is eventually tried again."""
        self._accepted[source, 0] *= _DECAY
        self._drafted[source, 0] *= _DECAY


def _initial_rate(source: DraftSource, matched: int) -> float:
    """Return the acceptance rate that is assumed before any draft has been observed."""
    if source is DraftSource.MODEL:
        return 0.8
    return matched / (matched + (0.5 if source is DraftSource.PREDICTION else 1.5 + 1 / max(matched, 1)))
