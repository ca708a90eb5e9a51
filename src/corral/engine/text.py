"""Turns tokens' bytes into text that is safe to send: whole characters, and nothing of a stop string."""

import codecs
from collections.abc import Iterable


class TextStream:
    """However the bytes are cut into pieces, the same text comes out."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.stopped = False
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, piece: bytes) -> str:
        text = self._held + self._decoder.decode(piece)
        # The stop string that is complete first wins, as it would if the text came a character at a time.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min((_opening(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back. The bytes of a character that the reply ended in are dropped."""
        held, self._held = self._held, ""
        return held


def _opening(text: str, stop: str) -> int:
    """Where the end of `text` starts to spell `stop`; its length, if it does not."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
