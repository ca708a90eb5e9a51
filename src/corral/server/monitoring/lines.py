"""The fields of a request's line in the log."""

import logging
from typing import Any

from msgspec import to_builtins
from msgspec.structs import asdict
from starlette.types import Scope

from corral.core.events import Failed
from corral.core.requests import Chat, Generate, Request
from corral.server.observability.records import RequestRecord
from corral.server.observability.traces import Trace

log = logging.getLogger("corral.requests")

_PATH_CHARACTERS = 200


def log_request(record: RequestRecord, trace: Trace, scope: Scope, *, with_prompts: bool) -> None:
    """Never the query or a header, where keys travel. Counts and times that are zero are left out."""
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
    """A name of ours, since an error's words may quote the prompt."""
    failed = next((job.last.error for job in trace.jobs if isinstance(job.last, Failed)), None)
    return (trace.error and trace.error.code) or failed


def _asked(request: Request) -> object:
    if isinstance(request, Generate):
        return to_builtins([one.messages if isinstance(one, Chat) else one for one in request.prompts])
    return to_builtins(request, enc_hook=str)
