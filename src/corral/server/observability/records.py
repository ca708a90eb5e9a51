"""The record of an HTTP request that has ended, and that request's line in the log."""

import logging
import time
from typing import Any, Literal, TypeVar

from msgspec import Struct, to_builtins
from msgspec.structs import asdict, astuple
from starlette.types import Scope

from corral.core.errors import WorkerError
from corral.core.events import CacheDivergence, Done, Failed, Timings, Usage
from corral.core.requests import Chat, Generate, Request
from corral.runtime.transport import RetryableError
from corral.server.caller import Caller
from corral.server.observability.trace import Span, Trace

Outcome = Literal["ok", "cancelled", "failed"]
_Counts = TypeVar("_Counts", Usage, Timings)

_ERROR_CHARACTERS = 500

log = logging.getLogger("corral.requests")

_PATH_CHARACTERS = 200


class Work(Struct, frozen=True):
    """What the models did for a request, as far as they have said.

    A worker reports on a request whose client has left only after its current step, so the figures may grow later.
    Those of a request that failed stay zero.
    """

    spans: list[Span]
    ended_at: float

    @property
    def usage(self) -> Usage:
        return _sum(Usage, [one.usage for one in self._reports])

    @property
    def seconds_by_stage(self) -> dict[str, float]:
        """The wait for the model, which includes any load, and then the fields of `Timings`."""
        timings = _sum(Timings, [one.timings for one in self._reports])
        return {
            "load_seconds": sum(span.load_seconds(self.ended_at) for span in self.spans),
            **asdict(timings),
        }

    @property
    def departure(self) -> CacheDivergence | None:
        return next((one.departure for one in reversed(self._reports) if one.departure), None)

    @property
    def _reports(self) -> list[Done]:
        return [span.done for span in self.spans if span.done]


class RequestRecord(Struct, frozen=True):
    """A request that has ended, as the log, the metrics and the Activity tab all see it."""

    id: str
    at: float
    """When the request ended, as a Unix time."""
    route: str
    status: int | None
    outcome: Outcome
    error: str | None
    caller: Caller | None
    model: str | None
    seconds: float
    work: Work

    @classmethod
    def of(cls, trace: Trace, route: str, caller: Caller | None) -> "RequestRecord":
        spans = trace.spans
        failure = next((span.last.message for span in spans if isinstance(span.last, Failed)), None)
        error = str(trace.error) if trace.error else failure
        if error or (trace.status or 0) >= 400:
            outcome: Outcome = "failed"
        else:
            is_finished = all(span.done and not span.done.cancelled for span in spans)
            outcome = "ok" if trace.status and is_finished else "cancelled"
        now = time.perf_counter()
        return cls(
            trace.id,
            time.time(),
            route,
            trace.status,
            outcome,
            error and error[:_ERROR_CHARACTERS],
            caller,
            spans[-1].model if spans else None,
            now - trace.arrived_at,
            Work(spans, now),
        )


def _sum(kind: type[_Counts], parts: list[_Counts]) -> _Counts:
    return kind(*map(sum, zip(*map(astuple, parts), strict=True)))


def log_request(record: RequestRecord, trace: Trace, scope: Scope, *, with_prompts: bool) -> None:
    """Write a request's line. Counts and times that are zero are left out.

    The line never has the query or a header, since keys travel there.
    """
    work = record.work
    times = {**work.seconds_by_stage, "seconds": record.seconds}
    fields: dict[str, Any] = {
        "id": record.id,
        "client": scope["client"][0] if scope.get("client") else None,
        "key": record.caller and record.caller.name,
        "method": scope["method"],
        "path": scope["path"][:_PATH_CHARACTERS],
        "status": record.status,
        "outcome": record.outcome,
        "cause": _cause(trace),
        "model": record.model,
        **asdict(work.usage),
        "left_cache_at": work.departure and work.departure.token,
        **{name: round(seconds, 4) for name, seconds in times.items()},
    }
    if with_prompts:
        fields |= {"error": record.error, "prompts": [_asked(request) for request in trace.requests]}
    log.info("request", extra={"fields": {name: value for name, value in fields.items() if value}})


def _cause(trace: Trace) -> str | None:
    """Name the cause of a failure by its code or class. An error's message may quote the prompt."""
    failed = next((span.last.error for span in trace.spans if isinstance(span.last, Failed)), None)
    if failed == RetryableError.__name__:
        failed = WorkerError.__name__
    return (trace.error and trace.error.code) or failed


def _asked(request: Request) -> object:
    """Return what a request asked of the model, for `--log-prompts`."""
    if isinstance(request, Generate):
        return to_builtins([one.messages if isinstance(one, Chat) else one for one in request.prompts])
    return {name: value for name, value in to_builtins(request, enc_hook=str).items() if name != "tenant"}
