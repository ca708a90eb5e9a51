"""Finds the span that a client has cut out of a story, so that what follows it need not be computed again."""

import numpy as np

from corral.engine.tokens import Tokens, shared_length

# Less than this after the span may be a phrase that two texts have in common, and is quick to compute anyway.
_LEAST_MOVED_TOKENS = 32
# A text that repeats itself has a great many places that begin alike.
_PLACES_TRIED = 16


def missing_span(old: Tokens, new: Tokens) -> tuple[range, int]:
    """The span of `old` that `new` lacks, which may be empty, and how much they share without it."""
    start = shared_length(old, new)
    rest = new[start:]
    span, moved = range(start, start), 0
    for end in _places(old, rest[:_LEAST_MOVED_TOKENS], after=start):
        shared = shared_length(old[end:], rest)
        # The story goes on where it was, but for an edit near its end. Anything else is another story.
        if shared > moved and shared >= max(_LEAST_MOVED_TOKENS, (len(old) - end) / 2):
            span, moved = range(start, end), shared
    return span, start + moved


def _places(text: Tokens, phrase: Tokens, after: int) -> list[int]:
    if len(phrase) < _LEAST_MOVED_TOKENS:
        return []
    tokens = np.array(text, np.int32)
    places = np.arange(after + 1, len(text) - len(phrase) + 1)
    for offset, token in enumerate(phrase):
        places = places[tokens[places + offset] == token]
    return list(places[:_PLACES_TRIED].tolist())
