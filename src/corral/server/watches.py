"""For a door that follows a generation, and may end it early with a reply that is still whole."""

import time
from collections.abc import AsyncGenerator, Callable

from msgspec.structs import replace

from corral.client.streams import Closed
from corral.core.events import Delta, Done, Event, Started, Timings, Usage
from corral.core.requests import Generate

Start = Callable[[Generate, Closed | None], AsyncGenerator[Event]]
"""The engine's events for a request. They just run out once it is closed."""

Watch = Callable[[Start, Generate], AsyncGenerator[Event]]
"""Stands between the engine and the writer of a reply."""


class Tally:
    """Counts the events of a request that `tells_tokens`, since a worker says no more once it is cancelled."""

    def __init__(self, request: Generate) -> None:
        self.unfinished = set(range(len(request.prompts) * request.options.n))
        self._started: Started | None = None
        self._tokens = 0
        self._started_at = time.perf_counter()
        self._replying_since: float | None = None

    def add(self, event: Event) -> None:
        if isinstance(event, Started):
            self._started, self._started_at = event, time.perf_counter()
        elif isinstance(event, Delta):
            self._tokens += len(event.tokens)
            self._replying_since = self._replying_since or time.perf_counter()
            (self.unfinished.discard if event.finish_reason else self.unfinished.add)(event.index)

    @property
    def reply_seconds(self) -> float:
        return time.perf_counter() - self._replying_since if self._replying_since else 0

    def cut(self, delta: Delta, warning: str | None = None) -> Delta:
        """As its choice's last, with the word on the prompt that the engine keeps for its own last."""
        warnings = (self._started.cuts.get(delta.index) if self._started else None, warning)
        told = delta.warning or " ".join(filter(None, warnings)) or None
        return replace(delta, finish_reason="length", stop=None, warning=told)

    def ending(self, warning: str | None = None) -> list[Event]:
        """The events that are missing. What was reused is not known, and counts as computed."""
        started = self._started or Started()
        prompt_seconds = (self._replying_since or time.perf_counter()) - self._started_at
        return [
            *([] if self._started else [started]),
            *(self.cut(Delta(index), warning) for index in sorted(self.unfinished)),
            Done(
                Usage(started.prompt_tokens, completion_tokens=self._tokens),
                timings=Timings(0, prompt_seconds, self.reply_seconds),
            ),
        ]
