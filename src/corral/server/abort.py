"""Ends generations early with a reply that is still whole, for KoboldCpp's abort and llama-server's limits."""

import time
from asyncio import CancelledError
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from corral.core.events import Delta, Done, Event, Logprob, Started, join_warnings
from corral.core.requests import Generate

# KoboldAI Lite reads the text of an aborted reply, and the log-probabilities of any reply, once it is over.
KEPT_GENERATIONS = 16
# SillyTavern's Stop closes the stream, and then posts an abort without a key. That follows within this time.
_ABORT_DELAY_SECONDS = 5

Start = Callable[[Generate, Future[None]], AsyncGenerator[Event]]
"""Runs a request and yields its events. Cancelling the future aborts it, and its `Done` then follows."""
Interceptor = Callable[[Start, Generate], AsyncGenerator[Event]]
"""Stands between the engine and a response writer. It starts the request, and may change its events."""


class _OpenChoices:
    """The choices of a request that have had no last delta. An aborted request leaves it to us to close them."""

    def __init__(self, request: Generate) -> None:
        self.indices = set(range(len(request.prompts) * request.options.n))
        self._started: Started | None = None

    def follow(self, event: Event) -> None:
        if isinstance(event, Started):
            self._started = event
        elif isinstance(event, Delta) and event.finish_reason:
            self.indices.discard(event.index)
        elif isinstance(event, Delta):
            self.indices.add(event.index)  # A model file may ask for more choices than the request did.

    def as_last(self, delta: Delta, warning: str | None = None) -> Delta:
        """Make a delta its choice's last, with the warning of a truncated prompt that the engine would have added."""
        cut = self._started.cuts.get(delta.index) if self._started else None
        warning = delta.warning or join_warnings(cut, warning)
        return replace(delta, finish_reason="length", stop=None, warning=warning)

    def closing_events(self, warning: str) -> list[Event]:
        """Make the events that a response writer still needs before `Done`."""
        opening = [] if self._started else [Started()]
        return [*opening, *(self.as_last(Delta(index), warning) for index in sorted(self.indices))]


@dataclass(eq=False)
class Generation:
    """What a client can poll of one request: the text and log-probabilities of its first choice."""

    genkey: str
    seed: int | None
    abort: Future[None] = field(default_factory=Future)
    texts: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    last: Delta | None = None
    done: Done | None = None
    ambiguous_until: float = 0
    """Until this time, an abort without a key may be meant for another generation that ran beside this one."""

    def add(self, event: Event) -> None:
        if isinstance(event, Delta) and event.index == 0:
            self.texts.append(event.text)
            self.logprobs += event.logprobs
            self.last = event
        elif isinstance(event, Done):
            self.done = event


class AbortRegistry:
    """One tenant's generations, which its clients can poll and abort from another connection by their `genkey`."""

    def __init__(self) -> None:
        self.running: list[Generation] = []
        self.finished: deque[Generation] = deque(maxlen=KEPT_GENERATIONS)
        self.total = 0
        self._abandoned_at: deque[float] = deque(maxlen=KEPT_GENERATIONS)
        """The times at which clients without a key left their generations, for as long as no abort has followed."""

    def find(self, genkey: str) -> Generation | None:
        """Find the latest generation with this key. Several that run at once without a key cannot be told apart."""
        running = [one for one in self.running if one.genkey == genkey]
        if not genkey and len(running) > 1:
            return None
        return next((one for one in reversed([*self.finished, *running]) if one.genkey == genkey), None)

    def abort(self, genkey: str) -> bool:
        """Abort the generations with this key.

        An abort without a key is meant for a generation that its client has just left, or else for one that runs alone.
        A user may also press Stop twice, or just as the reply ends, so one that was not alone a moment ago is spared.
        """
        if genkey:
            meant = [one for one in self.running if one.genkey == genkey]
        elif self._abandoned_at and time.monotonic() - self._abandoned_at.pop() < _ABORT_DELAY_SECONDS:
            return True
        else:
            alone = self.running if len(self.running) == 1 else []
            meant = [one for one in alone if one.ambiguous_until <= time.monotonic()]
        for generation in meant:
            generation.abort.cancel()
        return bool(meant)

    def watch(self, genkey: str) -> Interceptor:
        """Make the interceptor that keeps a request in this registry."""
        return partial(self._follow, genkey)

    async def _follow(self, genkey: str, start: Start, request: Generate) -> AsyncGenerator[Event]:
        generation, choices = Generation(genkey, _seed(request)), _OpenChoices(request)
        self.running.append(generation)
        try:
            async for event in start(request, generation.abort):
                choices.follow(event)
                if isinstance(event, Done) and event.cancelled:
                    for missing in choices.closing_events("The reply was cut: it was aborted."):
                        generation.add(missing)
                        yield missing
                generation.add(event)
                yield event
        except (CancelledError, GeneratorExit):
            if not (genkey or generation.done or generation.abort.cancelled()):
                self._abandoned_at.append(time.monotonic())
            raise
        finally:
            self.running.remove(generation)
            for other in () if generation.abort.cancelled() else self.running:
                other.ambiguous_until = time.monotonic() + _ABORT_DELAY_SECONDS
            if generation.last:
                self.finished.append(generation)
                self.total += 1


def _seed(request: Generate) -> int | None:
    own = request.options.seed
    return request.fallback.seed if own is None and request.fallback else own


def line_limits(n_indent: int, t_max_predict_ms: float) -> Interceptor | None:
    """Make the interceptor for llama-server's two limits, with which an editor keeps a suggestion short."""
    return partial(_limit_lines, n_indent, t_max_predict_ms) if n_indent or t_max_predict_ms > 0 else None


async def _limit_lines(
    n_indent: int, t_max_predict_ms: float, start: Start, request: Generate
) -> AsyncGenerator[Event]:
    abort: Future[None] = Future()
    choices = _OpenChoices(request)
    lines: defaultdict[int, LineScanner] = defaultdict(partial(LineScanner, n_indent))
    first_delta_at, last_delta_at, sent_tokens, is_cut = 0.0, 0.0, 0, False
    async with aclosing(start(request, abort)) as events:
        async for event in events:
            if isinstance(event, Delta):
                if event.index not in choices.indices:
                    continue
                last_delta_at = time.perf_counter()
                first_delta_at = first_delta_at or last_delta_at
                is_late = 0 < t_max_predict_ms < 1000 * (last_delta_at - first_delta_at)
                if (end := lines[event.index].end_in(event.text, is_late=is_late)) is not None:
                    is_cut |= not event.finish_reason
                    event = choices.as_last(replace(event, text=event.text[:end]))
                sent_tokens += len(event.tokens)
            elif isinstance(event, Done) and is_cut:
                # The worker went on past the cut until the abort reached it, and the client never sees those tokens.
                # The log and the metrics still count them, as work that was done.
                event = replace(
                    event,
                    usage=replace(event.usage, completion_tokens=sent_tokens),
                    timings=replace(event.timings, reply_seconds=last_delta_at - first_delta_at),
                )
            choices.follow(event)
            if is_cut and not choices.indices:
                abort.cancel()
            yield event


class LineScanner:
    """Finds where the line limits end one reply. That is the same place however its text is cut into deltas."""

    def __init__(self, least_indent: int) -> None:
        self._least_indent = least_indent
        self._indent: int | None = None
        """The indentation of the latest line, for as long as that line has nothing else."""

    def end_in(self, text: str, *, is_late: bool) -> int | None:
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._least_indent:
                return at
            elif character == "\n" and is_late:
                return at + 1
            else:
                self._indent = 0 if character == "\n" else None
        return None
