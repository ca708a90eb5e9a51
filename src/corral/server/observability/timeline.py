"""Speed, queue and KV cache use second by second, for the web page's Activity tab.

A worker reports its counters between two steps, and a step of a large model can take many seconds. So the tokens of
a report are spread over the time in which they were computed, and the newest seconds may not be counted yet.
"""

import asyncio
import math
import time
from collections import defaultdict, deque
from concurrent.futures import Future
from copy import copy
from typing import NamedTuple

from msgspec import Struct

from corral.core.stats import ModelCounters, ModelStatus
from corral.runtime.transport import Transport

STATS_SECONDS = 0.25
"""How long to wait for a worker's report. One that is in a longer step is described as it was before."""

_KEPT_SECONDS = 300
# The shortest time over which tokens are spread, so that those of a backend that times no steps still count.
_LEAST_SECONDS = 0.001


class LoadStats(NamedTuple):
    """How full one model's queue and KV cache are."""

    running: int = 0
    waiting: int = 0
    """The requests that wait for the model, or for room in its KV cache."""
    kv_tokens: int = 0
    active_tokens: int = 0
    cached_tokens: int = 0

    @classmethod
    def of(cls, status: ModelStatus) -> "LoadStats":
        stats = status.pulse
        held_back = min(stats.waiting, status.running)  # The worker's stats may be the older of the two.
        return cls(
            status.running - held_back,
            status.waiting + held_back,
            status.facts.kv_tokens if status.facts else 0,
            stats.active_tokens,
            stats.cached_tokens,
        )


class Sample(Struct, frozen=True):
    """One second of the timeline, for all models together. The `pool_` fields are about the KV cache."""

    at: int
    """The end of the second, as a Unix time."""
    prompt_tokens_per_second: float
    reply_tokens_per_second: float
    running: int
    waiting: int
    pool_tokens: int
    pool_active_tokens: int
    pool_cached_tokens: int


class Throughput:
    """The tokens that were computed in each recent second, by the Unix time of its end."""

    def __init__(self) -> None:
        self.prompt_tokens: defaultdict[int, float] = defaultdict(float)
        self.reply_tokens: defaultdict[int, float] = defaultdict(float)
        self._last: dict[str, tuple[ModelCounters, float]] = {}
        """Each model's counters, and when they last changed."""

    def count(self, counters: dict[str, ModelCounters], now: float) -> None:
        """Spread each model's new tokens over the time that its steps took, which has just ended."""
        for name, new in counters.items():
            old, changed_at = self._last.get(name, (ModelCounters(), -math.inf))
            if new != old:
                self._last[name] = copy(new), now
                # The steps of a cluster's replicas overlap, and so add up to more time than has passed.
                seconds = max(min(new.busy_seconds - old.busy_seconds, now - changed_at), _LEAST_SECONDS)
                _spread(self.prompt_tokens, new.prompt_tokens - old.prompt_tokens, now - seconds, now)
                _spread(self.reply_tokens, new.reply_tokens - old.reply_tokens, now - seconds, now)


def _spread(by_second: defaultdict[int, float], tokens: int, start: float, end: float) -> None:
    """Add tokens evenly to the seconds from `start` to `end`, and forget the seconds that are too old."""
    for at in range(math.floor(start) + 1, math.ceil(end) + 1):
        by_second[at] += tokens * (min(at, end) - max(at - 1, start)) / (end - start)
    for at in [at for at in by_second if at < end - _KEPT_SECONDS]:
        del by_second[at]


class Timeline:
    """Samples the workers' stats once a second. Nothing runs while no model has work."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._loads: deque[tuple[int, LoadStats]] = deque(maxlen=_KEPT_SECONDS)
        self._throughput = Throughput()
        self._asked_at: dict[Future[None], int] = {}
        """The latest report that each worker was asked for, and the second at which it was."""
        self._sampler: asyncio.Task[None] | None = None
        self._has_news = False

    def wake(self) -> None:
        """Start sampling, or keep on, since a request has come."""
        self._has_news = True
        if not self._sampler or self._sampler.done():
            self._sampler = asyncio.create_task(self._sample_while_busy())

    def samples(self) -> list[Sample]:
        """List the samples, oldest first, with no second left out."""
        now = int(time.time())
        if not self._loads or not self._sampler or self._sampler.done():
            self._sample_load(now)
        prompt, reply = self._throughput.prompt_tokens, self._throughput.reply_tokens
        return [
            Sample(at, round(prompt.get(at, 0), 3), round(reply.get(at, 0), 3), *load)
            for at, load in self._loads
            if at > now - _KEPT_SECONDS
        ]

    @property
    def uncounted_from(self) -> int | None:
        """The first sample whose speeds lack the tokens of a step that is still running, if any does."""
        return min((at for report, at in self._asked_at.items() if not report.done()), default=None)

    async def _sample_while_busy(self) -> None:
        is_busy = True
        while is_busy or self._has_news:
            self._has_news = False
            await asyncio.sleep(1.01 - time.time() % 1)
            now = int(time.time())
            await self._ask_for_reports(now)
            load = self._sample_load(now)
            # Cells may still count as active if the last request ended just after its worker's report.
            is_busy = bool(load.running or load.waiting or load.active_tokens or self.uncounted_from)

    async def _ask_for_reports(self, now: int) -> None:
        """Have each report counted when it arrives, and wait briefly for those that were not asked for before."""
        earlier = self._asked_at
        self._asked_at = {report: earlier.get(report, now) for report in self._transport.request_stats()}
        new = [asyncio.wrap_future(report) for report in self._asked_at.keys() - earlier.keys()]
        for report in new:
            report.add_done_callback(
                lambda _: self._throughput.count(self._transport.counters(), time.time())
            )
        if new:
            await asyncio.wait(new, timeout=STATS_SECONDS)

    def _sample_load(self, now: int) -> LoadStats:
        """Record the load of all models together. Any seconds that were skipped repeat the one before."""
        models = [LoadStats.of(status) for status in self._transport.statuses()]
        load = LoadStats(*map(sum, zip(*models, strict=True)))
        last_at, last = self._loads[-1] if self._loads else (now - 1, load)
        if now > last_at:
            self._loads.extend((at, last) for at in range(last_at + 1, now)[-_KEPT_SECONDS:])
            self._loads.append((now, load))
        return load
