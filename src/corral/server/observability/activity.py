"""Recent activity, for the web page: speed, queue and KV cache second by second, and the last requests."""

import asyncio
import heapq
import time
from collections import defaultdict, deque
from itertools import chain
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from corral.apis.common.encoding import Json
from corral.core.stats import ModelStatus
from corral.runtime.transport import Transport, refresh_stats
from corral.server.caller import Caller
from corral.server.observability.records import RequestRecord

_KEPT = 50
# A worker answers between two steps. One that is in a long step is described as it was before.
STATS_SECONDS = 0.25

_KEPT_SECONDS = 300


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


class RecentRequests:
    """The last requests of each tenant."""

    def __init__(self, *, shared_cache: bool) -> None:
        self._shared_cache = shared_cache
        self._by_tenant: defaultdict[str, deque[RequestRecord]] = defaultdict(lambda: deque(maxlen=_KEPT))

    def add(self, record: RequestRecord) -> None:
        if record.caller:
            self._by_tenant[record.caller.tenant].append(record)

    def rows(self, reader: Caller) -> list[Json]:
        """List what `reader` may see, newest first. An admin sees every tenant's requests, but none of their text."""
        lists = self._by_tenant.values() if reader.admin else [self._by_tenant.get(reader.tenant, ())]
        newest = heapq.nlargest(_KEPT, chain(*lists), key=lambda record: record.at)
        return [self._row(record, reader) for record in newest]

    def _row(self, record: RequestRecord, reader: Caller) -> Json:
        assert record.caller
        row = asdict(record)
        row |= {"caller": record.caller.name, **asdict(row.pop("usage")), **asdict(row.pop("timings"))}
        is_own = record.caller.tenant == reader.tenant
        if not is_own:
            row["error"] = None
        # In a cache that tenants share, the prefix may be another's.
        if record.departure and (not is_own or (self._shared_cache and reader.tenant)):
            row["departure"] = {"token": record.departure.token}
        return row


class Sample(Struct, frozen=True):
    """One second of the timeline, for all models together. The `pool_` fields are about the KV cache."""

    at: int
    """The second, as a Unix time."""
    prompt_tokens_per_second: float
    reply_tokens_per_second: float
    running: int
    waiting: int
    pool_tokens: int
    pool_active_tokens: int
    pool_cached_tokens: int


class Timeline:
    """Samples the workers' stats once a second. Nothing runs while no model has work."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._samples: deque[Sample] = deque(maxlen=_KEPT_SECONDS)
        self._sampler: asyncio.Task[None] | None = None
        self._has_news = False
        self._counted = (0, 0)

    def wake(self) -> None:
        """Start sampling, or keep on, since a request has come."""
        self._has_news = True
        if not self._sampler or self._sampler.done():
            self._sampler = asyncio.create_task(self._sample_while_busy())

    def samples(self) -> list[Sample]:
        """List the samples, oldest first, with no second left out."""
        now = int(time.time())
        if not self._sampler or self._sampler.done():
            self._add(self._sample(now, 0, 0))
        return [sample for sample in self._samples if sample.at > now - _KEPT_SECONDS]

    async def _sample_while_busy(self) -> None:
        since, is_busy = int(time.time()), True
        while is_busy or self._has_news:
            self._has_news = False
            await asyncio.sleep(1.01 - time.time() % 1)
            now = int(time.time())
            await refresh_stats(self._transport, STATS_SECONDS)
            sample = self._sample(now, *(count / max(now - since, 1) for count in self._new_tokens()))
            self._add(sample)
            since, is_busy = now, bool(sample.running or sample.waiting)

    def _new_tokens(self) -> tuple[int, int]:
        counters = self._transport.counters().values()
        prompt, reply = self._counted
        self._counted = sum(one.prompt_tokens for one in counters), sum(one.reply_tokens for one in counters)
        return self._counted[0] - prompt, self._counted[1] - reply

    def _sample(self, at: int, prompt_speed: float, reply_speed: float) -> Sample:
        models = [LoadStats.of(status) for status in self._transport.statuses()]
        return Sample(at, prompt_speed, reply_speed, *LoadStats(*map(sum, zip(*models, strict=True))))

    def _add(self, sample: Sample) -> None:
        if self._samples:
            last = self._samples[-1]
            if sample.at <= last.at:
                return
            idle = replace(last, prompt_tokens_per_second=0, reply_tokens_per_second=0)
            skipped = range(last.at + 1, sample.at)[-_KEPT_SECONDS:]
            self._samples.extend(replace(idle, at=at) for at in skipped)
        self._samples.append(sample)
