"""A request that has ended, as the log, the metrics and the Activity tab all see it."""

import time
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from corral.core.events import CacheDivergence, Done, Failed, Timings, Usage
from corral.server.middleware import Caller
from corral.server.observability.traces import Trace

Outcome = Literal["ok", "cancelled", "failed"]
_Counts = TypeVar("_Counts", Usage, Timings)

_ERROR_CHARACTERS = 500


class RequestRecord(Struct, frozen=True):
    id: str
    at: float
    """When it ended, as a Unix time."""
    route: str
    status: int | None
    outcome: Outcome
    error: str | None
    caller: Caller | None
    model: str | None
    usage: Usage
    timings: Timings
    """Both are zero for a request that was cut short."""
    load_seconds: float
    """Until the model had it queued."""
    seconds: float
    departure: CacheDivergence | None

    @classmethod
    def of(cls, trace: Trace, route: str, caller: Caller | None) -> "RequestRecord":
        jobs = trace.jobs
        done = [job.last for job in jobs if isinstance(job.last, Done)]
        failure = next((job.last.message for job in jobs if isinstance(job.last, Failed)), None)
        error = str(trace.error) if trace.error else failure
        if error or (trace.status or 0) >= 400:
            outcome: Outcome = "failed"
        else:
            outcome = "ok" if trace.status and len(done) == len(jobs) else "cancelled"
        return cls(
            trace.id,
            time.time(),
            route,
            trace.status,
            outcome,
            error and error[:_ERROR_CHARACTERS],
            caller,
            jobs[-1].model if jobs else None,
            _sum(Usage, [one.usage for one in done]),
            _sum(Timings, [one.timings for one in done]),
            sum(job.started_at - job.asked_at for job in jobs),
            time.perf_counter() - trace.arrived_at,
            next((one.departure for one in reversed(done) if one.departure), None),
        )


def _sum(kind: type[_Counts], parts: list[_Counts]) -> _Counts:
    return kind(*map(sum, zip(*map(astuple, parts), strict=True)))
