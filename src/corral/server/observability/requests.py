"""Gives each HTTP request an id and a trace, and records it when it ends, however it ends."""

import errno
import logging
from collections.abc import Awaitable

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corral.apis.common.errors import RETRY_SHORTLY, HttpError
from corral.config.server import LogConfig
from corral.core.requests import Embed, Generate, Rerank
from corral.runtime.transport import Transport
from corral.server.middleware.auth import HEALTH_PATHS, Refuse
from corral.server.observability import records
from corral.server.observability.metrics import Metrics
from corral.server.observability.recent import RecentRequests
from corral.server.observability.records import RequestRecord
from corral.server.observability.timeline import Timeline
from corral.server.observability.trace import Trace

# These routes are polled all day, or fetched by the dozen, and a line for each answer would bury the others.
_POLLED = {
    *HEALTH_PATHS,
    *("/metrics", "/corral/activity", "/corral/models", "/api/extra/generate/check", "/api/extra/perf"),
    *("/corral/pulls", "/corral/catalog", "/page/{path:path}"),
}
# These routes only ask about a model, as the page's load form does at each change. A refusal is their answer.
_QUESTIONS = {"/corral/estimate", "/corral/find"}

log = logging.getLogger(__name__)

# OpenAI's clients read the first, and Anthropic's the second.
_ID_HEADERS = (b"x-request-id", b"request-id")


class Monitor:
    """Hands each request that has ended to the log, the metrics and the list of recent requests."""

    def __init__(self, transport: Transport, logs: LogConfig, *, share_cache: bool) -> None:
        self._logs = logs
        self.metrics = Metrics(transport)
        self.recent = RecentRequests(shared_cache=share_cache)
        self.timeline = Timeline(transport)

    def record(self, trace: Trace, scope: Scope) -> None:
        # Metrics are labelled with the route's pattern, since a client can make up any number of paths.
        route = getattr(scope.get("route"), "path", "other")
        if trace.status == 503 and route in _POLLED:  # Asking whether the server is ready is no failure.
            return
        record = RequestRecord.of(trace, route, scope.get("caller"))
        self.metrics.count(record, trace)
        computes = any(isinstance(request, Generate | Embed | Rerank) for request in trace.requests)
        if computes or (record.error and scope["method"] == "POST" and route not in _QUESTIONS):
            self.recent.add(record)
        if self._logs.log_requests and not (record.outcome == "ok" and route in _POLLED):
            records.log_request(record, trace, scope, with_prompts=self._logs.log_prompts)


class RequestLogMiddleware:
    """The outermost middleware. It also turns a bug into a 500 that names the request in the log."""

    def __init__(self, app: ASGIApp, monitor: Monitor, refuse: Refuse) -> None:
        self._app, self._monitor, self._refuse = app, monitor, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        trace = scope["trace"] = Trace()

        def send_with_id(message: Message) -> Awaitable[None]:
            if trace.status is None:
                trace.status = message["status"]
                ids = [(name, trace.id.encode()) for name in _ID_HEADERS]
                message["headers"] = [*message.get("headers", ()), *ids]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            trace.error = _unexpected(error, trace)
            if trace.status is None:
                response = await self._refuse(Request(scope), trace.error)
                await response(scope, receive, send_with_id)
        finally:
            self._monitor.record(trace, scope)


def _unexpected(error: Exception, trace: Trace) -> HttpError:
    """Make the answer to an exception that no route expected, and log it if it is a bug."""
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return HttpError(
            503, "The server has too many open files. Try again shortly.", "open_files", RETRY_SHORTLY
        )
    log.error("Request %s met a bug in Corral.", trace.id, exc_info=error)
    return HttpError(500, f"This is a bug in Corral. Its log has the details, under {trace.id}.")
