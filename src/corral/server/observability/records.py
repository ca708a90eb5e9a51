"""The record of an HTTP request that has ended, and that request's line in the log."""

import logging
import time
from typing import Any, Literal, TypeVar

from msgspec import Struct, to_builtins
from msgspec.structs import asdict, astuple
from starlette.types import Scope

from corral.core.errors import WorkerError
from corral.core.events import CacheDivergence, Failed, Timings, Usage
from corral.core.requests import Chat, Generate, Request
from corral.runtime.transport import RetryableError
from corral.server.caller import Caller
from corral.server.observability.trace import Trace

Outcome = Literal["ok", "cancelled", "failed"]
_Counts = TypeVar("_Counts", Usage, Timings)

_ERROR_CHARACTERS = 500

log = logging.getLogger("corral.requests")

_PATH_CHARACTERS = 200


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
    usage: Usage
    timings: Timings
    """These and `usage` are zero if the request failed, or if its client left."""
    load_seconds: float
    """The time until the model had the request in its queue, which includes any load."""
    seconds: float
    departure: CacheDivergence | None

    @classmethod
    def of(cls, trace: Trace, route: str, caller: Caller | None) -> "RequestRecord":
        spans = trace.spans
        done = [span.done for span in spans if span.done]
        failure = next((span.last.message for span in spans if isinstance(span.last, Failed)), None)
        error = str(trace.error) if trace.error else failure
        if error or (trace.status or 0) >= 400:
            outcome: Outcome = "failed"
        else:
            finished = [one for one in done if not one.cancelled]
            outcome = "ok" if trace.status and len(finished) == len(spans) else "cancelled"
        return cls(
            trace.id,
            time.time(),
            route,
            trace.status,
            outcome,
            error and error[:_ERROR_CHARACTERS],
            caller,
            spans[-1].model if spans else None,
            _sum(Usage, [one.usage for one in done]),
            _sum(Timings, [one.timings for one in done]),
            sum(span.started_at - span.asked_at for span in spans),
            time.perf_counter() - trace.arrived_at,
            next((one.departure for one in reversed(done) if one.departure), None),
        )


def _sum(kind: type[_Counts], parts: list[_Counts]) -> _Counts:
    return kind(*map(sum, zip(*map(astuple, parts), strict=True)))


def log_request(record: RequestRecord, trace: Trace, scope: Scope, *, with_prompts: bool) -> None:
    """Write a request's line. Counts and times that are zero are left out.

    The line never has the query or a header, since keys travel there.
    """
    times = {"load_seconds": record.load_seconds, **asdict(record.timings), "seconds": record.seconds}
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
        **asdict(record.usage),
        "left_cache_at": record.departure and record.departure.token,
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
