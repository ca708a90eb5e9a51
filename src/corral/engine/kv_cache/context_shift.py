"""Finds the span that a client has cut out of a story, so that what follows it need not be computed again."""

from dataclasses import dataclass, field

import numpy as np

from corral.engine.tokens import Tokens, as_tokens, shared_length

# Less than this after the span may be a phrase that two texts have in common, and is quick to compute anyway.
_LEAST_MOVED_TOKENS = 32
_LONGEST_SEAM_TOKENS = 4
# A text that repeats itself has a great many places that begin alike.
_PLACES_TRIED = 16


@dataclass(frozen=True)
class ShiftSpan:
    """The tokens from `start` to `end` give way to fewer, as a rule none. It is empty if nothing is missing."""

    start: int
    end: int
    seam: Tokens = field(default_factory=as_tokens)
    """A client cuts text, so the word at the cut may come out as other tokens."""


def find_shift_span(old: Tokens, new: Tokens) -> tuple[ShiftSpan, int]:
    """The cut that makes `old` most like `new`, and how much of `new` it then is."""
    start = shared_length(old, new)
    for kept in range(start, start + _LONGEST_SEAM_TOKENS + 1):
        seam, rest = new[start:kept], new[kept:]
        if len(rest) < _LEAST_MOVED_TOKENS or min(seam, default=0) < 0:
            break
        ends = _places(old, rest[:_LEAST_MOVED_TOKENS], after=kept)
        moved = {end: shared_length(old[end:], rest) for end in ends}
        # The story goes on where it was, but for an edit near its end. Anything else is another story.
        if ends := [end for end in ends if 2 * moved[end] >= len(old) - end]:
            end = max(ends, key=moved.__getitem__)
            return ShiftSpan(start, end, seam), kept + moved[end]
    return ShiftSpan(start, start), start


def _places(text: Tokens, phrase: Tokens, after: int) -> list[int]:
    tokens = np.array(text, np.int32)
    places = np.arange(after + 1, len(text) - len(phrase) + 1)
    for offset, token in enumerate(phrase):
        places = places[tokens[places + offset] == token]
        if not places.size:
            break
    return list(places[:_PLACES_TRIED].tolist())
