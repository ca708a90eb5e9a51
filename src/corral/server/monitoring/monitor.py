"""Hands each request that has ended to the log, the metrics and the list of recent ones."""

from starlette.types import Scope

from corral.core.logs import LogConfig
from corral.core.requests import Embed, Generate, Rerank
from corral.server.middleware.auth import HEALTH_PATHS
from corral.server.monitoring import lines
from corral.server.monitoring.recent import RecentRequests
from corral.server.observability.activity import Timeline
from corral.server.observability.metrics import Metrics
from corral.server.observability.records import RequestRecord
from corral.server.observability.traces import Trace
from corral.server.watched_engine import WatchedEngine

# These routes are asked all day, or by the dozen, and a line for each answer would bury the others.
_POLLED = {
    *HEALTH_PATHS,
    *("/metrics", "/corral/activity", "/corral/models", "/api/extra/generate/check", "/api/extra/perf"),
    "/page/{path:path}",
}


class Monitor:
    def __init__(self, engine: WatchedEngine, logs: LogConfig) -> None:
        self._logs = logs
        self.metrics = Metrics(engine)
        self.recent = RecentRequests(shared_cache=engine.shares_cache)
        self.timeline = Timeline(engine)
        engine.on_work = self.timeline.wake

    def record(self, trace: Trace, scope: Scope) -> None:
        # The route's pattern, since a client can make up any number of paths.
        route = getattr(scope.get("route"), "path", "other")
        record = RequestRecord.of(trace, route, scope.get("caller"))
        self.metrics.count(record, trace)
        computes = any(isinstance(request, Generate | Embed | Rerank) for request in trace.requests)
        if computes or (record.error and scope["method"] == "POST"):
            self.recent.add(record)
        if self._logs.log_requests and not (record.outcome == "ok" and route in _POLLED):
            lines.log_request(record, trace, scope, with_prompts=self._logs.log_prompts)
