"""Keeps every part of a stop string out of a reply's text."""

from collections.abc import Iterable

from corral.engine.output.holdback import HoldbackMatcher


class StopChecker:
    """However the text is cut into pieces, the same text comes out."""

    def __init__(self, stops: Iterable[str], *, keep_stop: bool = False) -> None:
        self.stop: str | None = None
        """The stop string that was found."""
        self._stops = [stop for stop in stops if stop]
        self._holdback = HoldbackMatcher(self._stops)
        self._keep_stop = keep_stop
        self._held = ""

    def push(self, piece: str) -> str:
        text = self._held + piece
        # The stop string that is complete first wins, as it would if the text came a character at a time.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stop, self._held = text[start:end], ""
            return text[: end if self._keep_stop else start]
        safe = self._holdback.partial_start(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back."""
        held, self._held = self._held, ""
        return held
