"""Text that arrives in pieces. A parser reads it as a generator, which yields when it needs the next piece.

Nothing is scanned twice but what may be the start of a marker, so reading takes time linear in the text.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterable
from functools import lru_cache
from typing import TypeAlias, TypeVar

Result = TypeVar("Result")
Reading: TypeAlias = Generator[None, None, Result]
Sink = Callable[[str], object]


def discard(_: str) -> None:
    pass


class Cursor:
    def __init__(self, text: str = "") -> None:
        self._text = text
        self._at = 0

    def feed(self, text: str) -> None:
        self._text, self._at = self.unread + text, 0

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        return text

    def up_to(self, markers: tuple[str, ...], sink: Sink = discard) -> Reading[str]:
        """Give `sink` the text before the first of the markers. Gives that marker, which stays unread."""
        whole, starts = _finders(markers)
        while True:
            found = whole.search(self._text, self._at)
            end = found.start() if found else len(self._text)
            # A marker that is still arriving may have started before, or with, the one that is whole.
            started = starts.search(
                self._text, max(self._at, len(self._text) - max(map(len, markers), default=0))
            )
            if started and started.start() <= end:
                found, end = None, started.start()
            if text := self.take(end - self._at):
                sink(text)
            if found:
                return found[0]
            yield

    def through(self, markers: tuple[str, ...], sink: Sink = discard) -> Reading[str]:
        marker = yield from self.up_to(markers, sink)
        return self.take(len(marker))

    def skip(self, words: Iterable[str]) -> Reading[None]:
        """Pass each of the words in turn, with whatever lies before it."""
        for word in words:
            yield from self.through((word,))

    def skip_any(self, characters: str) -> Reading[None]:
        while (yield from self.peek()) in characters:
            self._at += 1

    def peek(self) -> Reading[str]:
        while self._at == len(self._text):
            yield
        return self._text[self._at]

    def takes(self, options: Collection[str]) -> Reading[str]:
        """Read the longest of the options that comes next. Gives it, or nothing."""
        longest = max(map(len, options))
        while True:
            ahead = self._text[self._at : self._at + longest]
            if not any(option != ahead and option.startswith(ahead) for option in options):
                return self.take(
                    max((len(option) for option in options if ahead.startswith(option)), default=0)
                )
            yield


@lru_cache(maxsize=256)
def _finders(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Of a whole marker, and of the start of one at the end of the text."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole, started = (
        "|".join(map(re.escape, texts)) or "(?!)"
        for texts in (sorted(markers, key=len, reverse=True), starts)
    )
    return re.compile(whole), re.compile(rf"(?:{started})\Z")
