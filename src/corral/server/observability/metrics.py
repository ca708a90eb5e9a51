"""Prometheus's metrics. Requests are counted as they end, and all else is read when it is scraped."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from corral.core.requests import Generate
from corral.runtime.transport import Transport, refresh_stats
from corral.server.observability.records import RequestRecord
from corral.server.observability.timeline import STATS_SECONDS, LoadStats
from corral.server.observability.trace import Trace

_WAIT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKEN_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5)

# The name and the help of each metric: by the field of `LoadStats` for gauges, and of `ModelCounters` for counters.
_GAUGES = {
    "running": ("requests_running", "Requests that are being computed."),
    "waiting": ("requests_waiting", "Requests that wait for their model, or for room in its KV cache."),
    "kv_tokens": ("pool_tokens", "The size of the KV cache, in tokens."),
    "active_tokens": ("pool_active_tokens", "KV cache cells that running requests hold."),
    "cached_tokens": ("pool_cached_tokens", "KV cache cells that only idle prefixes hold."),
}
_COUNTERS = {
    "loads": ("model_loads", "Loads that succeeded."),
    "load_seconds": ("model_load_seconds", "The time that those loads took."),
    "crashes": ("worker_crashes", "Workers that died or hung."),
    "restarts": ("worker_restarts", "Loads that followed a crash."),
    "prompt_tokens": (
        "live_prompt_tokens",
        "Prompt tokens computed, also for running and cancelled requests.",
    ),
    "reply_tokens": ("live_reply_tokens", "Reply tokens made, also for running and cancelled requests."),
}


class Metrics:
    """The registry of one server's metrics."""

    def __init__(self, transport: Transport) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._transport = transport
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Models(transport))
        self._requests = Counter(
            "corral_requests", "Requests that have ended.", ["route", "status", "outcome"], registry=registry
        )
        tokens = Counter(
            "corral_tokens", "The tokens of requests that finished.", ["model", "kind"], registry=registry
        )
        self._tokens = cache(tokens.labels)
        self._queue = self._histogram(
            "queue", "The wait for the model and for room in its KV cache.", _WAIT_BUCKETS
        )
        self._first = self._histogram(
            "time_to_first_token", "The time from a request's arrival to its first token.", _WAIT_BUCKETS
        )
        self._between = self._histogram(
            "time_between_tokens", "The mean time between two tokens of each reply.", _TOKEN_BUCKETS
        )

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"corral_{name}_seconds", text, ["model"], buckets=buckets, registry=self._registry)

    def count(self, record: RequestRecord, trace: Trace) -> None:
        self._requests.labels(record.route, record.status or "none", record.outcome).inc()
        if record.outcome == "ok" and record.work.usage.total_tokens:
            self._count_tokens(record)
            self._count_times(record, trace)

    def _count_tokens(self, record: RequestRecord) -> None:
        usage = record.work.usage
        for kind, count in {
            "computed": usage.prompt_tokens - usage.cached_tokens,
            "reused": usage.cached_tokens,
            "generated": usage.completion_tokens,
            "drafted": usage.drafted_tokens,
            "accepted": usage.accepted_tokens,
            "forced": usage.forced_tokens,
        }.items():
            self._tokens(record.model, kind).inc(count)

    def _count_times(self, record: RequestRecord, trace: Trace) -> None:
        span = next((span for span in reversed(trace.spans) if span.generates), None)
        if not (span and span.done):
            return
        replying = span.done.timings.reply_seconds
        stages = record.work.seconds_by_stage
        self._queue.labels(span.model).observe(stages["load_seconds"] + stages["queue_seconds"])
        self._first.labels(span.model).observe(max(span.heard_at - replying - trace.arrived_at, 0))
        request = next(request for request in reversed(trace.requests) if isinstance(request, Generate))
        gaps = span.done.usage.completion_tokens / (len(request.prompts) * request.options.n) - 1
        if gaps >= 1:
            self._between.labels(span.model).observe(replying / gaps)

    async def text(self) -> bytes:
        await refresh_stats(self._transport, STATS_SECONDS)
        return prometheus_client.generate_latest(self._registry)


class _Models(Collector):
    """Collects each model's gauges and counters from the transport."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def collect(self) -> Iterator[Metric]:
        # A name has two workers while one with new settings takes over.
        workers: defaultdict[str, list[LoadStats]] = defaultdict(list)
        for status in self._transport.statuses():
            workers[status.name].append(LoadStats.of(status))
        for field, (name, text) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"corral_{name}", text, labels=["model"])
            for model, loads in workers.items():
                gauge.add_metric([model], sum(getattr(one, field) for one in loads))
            yield gauge
        for field, (name, text) in _COUNTERS.items():
            counter = CounterMetricFamily(f"corral_{name}", text, labels=["model"])
            for model, counters in self._transport.counters().items():
                counter.add_metric([model], getattr(counters, field))
            yield counter
