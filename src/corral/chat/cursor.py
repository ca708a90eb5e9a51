"""A cursor over text that arrives in pieces, for parsers that are written as generators.

A method that may need more text is a generator, and yields until the next `feed`. Only the possible start of a marker
is ever scanned twice, so parsing takes time linear in the length of the text.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterable
from functools import lru_cache
from typing import TypeAlias, TypeVar

from corral.core.vocab import one_of
from corral.engine.output.holdback import HoldbackMatcher

_Result = TypeVar("_Result")
Resumable: TypeAlias = Generator[None, None, _Result]
"""A parsing step that yields whenever it needs more text, and then returns its result. Call it with `yield from`."""
Sink = Callable[[str], object]
"""A function that receives text as soon as it is read."""


def _discard(_: str) -> None:
    pass


class Cursor:
    """A read position in a growing text. What has been read is dropped at the next `feed`."""

    def __init__(self, text: str = "") -> None:
        self._text = text
        self._position = 0

    def feed(self, text: str) -> None:
        """Append the next piece of text."""
        self._text, self._position = self.unread + text, 0

    @property
    def unread(self) -> str:
        return self._text[self._position :]

    def take(self, count: int) -> str:
        """Read up to `count` characters that have already arrived."""
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        return text

    def peek(self) -> Resumable[str]:
        """Return the next character without reading it."""
        while self._position == len(self._text):
            yield
        return self._text[self._position]

    def read_until(self, markers: tuple[str, ...], sink: Sink = _discard) -> Resumable[str]:
        """Pass the text before the first of the markers to `sink`, and return that marker, which stays unread.

        Of two markers that start at the same place, the longer one wins. With no markers, this never returns.
        """
        any_marker, holdback = _matchers(markers)
        while True:
            found = any_marker.search(self._text, self._position)
            end = found.start() if found else len(self._text)
            # An incomplete marker may have started before the complete one, or at the same place.
            partial_start = holdback.partial_start(self._text, self._position)
            if partial_start <= end:
                found, end = None, partial_start
            if text := self.take(end - self._position):
                sink(text)
            if found:
                return found[0]
            yield

    def read_through(self, markers: tuple[str, ...], sink: Sink = _discard) -> Resumable[str]:
        """Do as `read_until` does, and read the marker too."""
        marker = yield from self.read_until(markers, sink)
        return self.take(len(marker))

    def read_longest(self, candidates: Collection[str]) -> Resumable[str]:
        """Read and return the longest of the candidates that comes next, or an empty string if none does."""
        longest = max(map(len, candidates))
        while True:
            ahead = self._text[self._position : self._position + longest]
            if not any(candidate != ahead and candidate.startswith(ahead) for candidate in candidates):
                lengths = (len(candidate) for candidate in candidates if ahead.startswith(candidate))
                return self.take(max(lengths, default=0))
            yield

    def skip_past(self, words: Iterable[str]) -> Resumable[None]:
        """Skip each of the words in order, together with whatever comes before it."""
        for word in words:
            yield from self.read_through((word,))

    def skip_chars(self, characters: str) -> Resumable[None]:
        """Skip any run of these characters."""
        while (yield from self.peek()) in characters:
            self._position += 1


@lru_cache(maxsize=256)
def _matchers(markers: tuple[str, ...]) -> tuple[re.Pattern[str], HoldbackMatcher]:
    """Return the matcher of complete markers, and that of incomplete ones at the end of a text."""
    return one_of(markers), HoldbackMatcher(markers)
