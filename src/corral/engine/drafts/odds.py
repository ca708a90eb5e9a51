"""How often a guessed token turns out right."""

from collections import defaultdict
from enum import IntEnum, auto

from corral.engine.spec_decode.ngram import LONGEST_MATCH

# Matches of about equal length are counted together.
_BUCKETS = [
    max(start for start in (0, 1, 2, 3, 4, 6, 8, 12, 16, 32, 64) if start <= n)
    for n in range(LONGEST_MATCH + 1)
]
# How many guesses' worth of evidence a prior is, and how fast old evidence fades.
_PRIOR_WEIGHT, _FADING = 6, 0.99


class DraftSource(IntEnum):
    OWN = auto()
    """The request's prompt and its reply so far."""
    RECENT = auto()
    PREDICTION = auto()
    MODEL = auto()


class AcceptanceStats:
    """By source and by the length of the match that the token extends. A request's odds start from the engine's."""

    def __init__(self, prior: "AcceptanceStats | None" = None) -> None:
        self._prior = prior
        self._hits: defaultdict[tuple[DraftSource, int], float] = defaultdict(float)
        self._tries: defaultdict[tuple[DraftSource, int], float] = defaultdict(float)

    def chance(self, source: DraftSource, matched: int) -> float:
        key = source, _BUCKETS[min(matched, LONGEST_MATCH)]
        prior = self._prior.chance(source, matched) if self._prior else _first_guess(*key)
        return (self._hits[key] + _PRIOR_WEIGHT * prior) / (self._tries[key] + _PRIOR_WEIGHT)

    def record(self, source: DraftSource, matched: int, hit: bool) -> None:
        key = source, _BUCKETS[min(matched, LONGEST_MATCH)]
        self._hits[key] = self._hits[key] * _FADING + hit
        self._tries[key] = self._tries[key] * _FADING + 1
        if self._prior:
            self._prior.record(source, matched, hit)

    def fade(self, source: DraftSource) -> None:
        """For a source that is not being tried, so that one day it is again."""
        self._hits[source, 0] *= _FADING
        self._tries[source, 0] *= _FADING


def _first_guess(source: DraftSource, matched: int) -> float:
    if source is DraftSource.MODEL:
        return 0.8
    return matched / (matched + (0.5 if source is DraftSource.PREDICTION else 1.5 + 1 / max(matched, 1)))
