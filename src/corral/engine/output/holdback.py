"""Finds the end of a growing text that may be the beginning of a marker, and so cannot be sent yet.

A marker is any string that the caller looks for: a stop string, a banned string, or the tag of a tool call.
"""

from bisect import bisect_right
from collections.abc import Iterable


class HoldbackMatcher:
    """Matches partial markers at the end of a text. It keeps no state, so replies can share one.

    Complete markers are the caller's to find, because callers differ in which of two overlapping ones wins.
    """

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = sorted({marker for marker in markers if marker})
        self._initials = frozenset(marker[0] for marker in self._markers)
        self._longest = max(map(len, self._markers), default=0)

    def partial_start(self, text: str, start: int = 0) -> int:
        """Return the first index from `start` on at which an incomplete marker runs to the end of `text`.

        Without one, return `len(text)`. A complete marker counts only if a longer marker begins with it.
        """
        end = len(text)
        if end - start >= self._longest:
            start = end - self._longest + 1
        if self._initials.isdisjoint(text[start:]):
            return end
        markers = self._markers
        for index in range(start, end):
            if text[index] in self._initials:
                tail = text[index:]
                # Markers that extend `tail` sort directly after it.
                following = bisect_right(markers, tail)
                if following < len(markers) and markers[following].startswith(tail):
                    return index
        return end
