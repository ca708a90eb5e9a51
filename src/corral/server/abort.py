"""The generations that a client can poll and abort from another connection.

Each tenant has its own, and of those that are over only the latest few are kept.
"""

import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from corral.client.streams import Closed
from corral.core.events import Delta, Done, Event, Logprob, Started, Timings, Usage
from corral.core.requests import Generate

# MERGED: For a door that follows a generation, and may end it early with a reply that is still whole.


Start = Callable[[Generate, Closed | None], AsyncGenerator[Event]]
"""The engine's events for a request. They just run out once it is closed."""

Watch = Callable[[Start, Generate], AsyncGenerator[Event]]
"""Stands between the engine and the writer of a reply."""


class Tally:
    """Counts the events of a request that `return_token_ids`, since a worker says no more once it is cancelled."""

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


# Lite reads the text of an aborted reply, and the log-probabilities of any, once it is over.
KEPT_RUNS = 16


@dataclass(eq=False)
class RunningGeneration:
    """The first choice of one request."""

    genkey: str
    seed: int | None
    closed: Closed = field(default_factory=Future)
    texts: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    last: Delta | None = None
    done: Done | None = None

    def add(self, event: Event) -> None:
        if isinstance(event, Delta) and event.index == 0:
            self.texts.append(event.text)
            self.logprobs += event.logprobs
            self.last = event
        elif isinstance(event, Done):
            self.done = event


class AbortRegistry:
    """One tenant's."""

    def __init__(self) -> None:
        self.running: list[RunningGeneration] = []
        self.over: deque[RunningGeneration] = deque(maxlen=KEPT_RUNS)
        self.total = 0

    def find(self, genkey: str) -> RunningGeneration | None:
        """The latest with this key. Several that run at once without a key cannot be told apart."""
        running = [run for run in self.running if run.genkey == genkey]
        if not genkey and len(running) > 1:
            return None
        return next((run for run in reversed([*self.over, *running]) if run.genkey == genkey), None)

    def abort(self, genkey: str) -> bool:
        """Without a key, only a request that runs alone is known to be the caller's."""
        if genkey:
            meant = [run for run in self.running if run.genkey == genkey]
        else:
            meant = self.running if len(self.running) == 1 else []
        for run in meant:
            run.closed.cancel()
        return bool(meant)

    def watch(self, genkey: str) -> Watch:
        return partial(self._follow, genkey)

    async def _follow(self, genkey: str, start: Start, request: Generate) -> AsyncGenerator[Event]:
        run, tally = RunningGeneration(genkey, _seed(request)), Tally(request)
        self.running.append(run)
        try:
            async for event in start(replace(request, return_token_ids=True), run.closed):
                run.add(event)
                tally.add(event)
                yield event
            for event in [] if run.done else tally.ending("The reply was cut: it was aborted."):
                run.add(event)
                yield event
        finally:
            self.running.remove(run)
            if run.last:
                self.over.append(run)
                self.total += 1


def _seed(request: Generate) -> int | None:
    own = request.options.seed
    return request.fallback.seed if own is None and request.fallback else own
