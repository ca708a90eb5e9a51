"""Context shift: finds the span that a client cut out of its prompt, so that the KV after it can be reused."""

from dataclasses import dataclass, field

import numpy as np

from corral.engine.tokens import Tokens, as_tokens, shared_length

# A shorter match after the span may be a phrase that two texts have in common, and is quick to compute anyway.
_MIN_SHIFTED_TOKENS = 32
_MAX_REPLACEMENT_TOKENS = 4
# A repetitive text has a great many places at which the span could end, so only the first few are tried.
_MAX_OCCURRENCES = 16


@dataclass(frozen=True)
class ShiftSpan:
    """A range of a slot's tokens that a new prompt lacks. It is empty if nothing is missing."""

    start: int
    end: int
    replacement: Tokens = field(default_factory=as_tokens)
    """The tokens that take its place, usually none. A client cuts text, so the word at the cut may tokenize anew."""


def find_shift_span(cached: Tokens, prompt: Tokens) -> tuple[ShiftSpan, int]:
    """Return the span whose removal makes `cached` match most of `prompt`, and the length of that match."""
    start = shared_length(cached, prompt)
    for rest_start in range(start, start + _MAX_REPLACEMENT_TOKENS + 1):
        replacement, rest = prompt[start:rest_start], prompt[rest_start:]
        has_image = min(replacement, default=0) < 0
        if len(rest) < _MIN_SHIFTED_TOKENS or has_image:
            break
        ends = _find_occurrences(cached, rest[:_MIN_SHIFTED_TOKENS], after=rest_start)
        shifted = {end: shared_length(cached[end:], rest) for end in ends}
        # The same text goes on as it did, but for an edit near its end. A match of less than half is another text.
        if ends := [end for end in ends if 2 * shifted[end] >= len(cached) - end]:
            end = max(ends, key=shifted.__getitem__)
            return ShiftSpan(start, end, replacement), rest_start + shifted[end]
    return ShiftSpan(start, start), start


def _find_occurrences(text: Tokens, phrase: Tokens, after: int) -> list[int]:
    """Return the first few indices beyond `after` at which `phrase` occurs in `text`."""
    tokens = np.array(text, np.int32)
    starts = np.arange(after + 1, len(text) - len(phrase) + 1)
    for offset, token in enumerate(phrase):
        starts = starts[tokens[starts + offset] == token]
        if not starts.size:
            break
    return list(starts[:_MAX_OCCURRENCES].tolist())
