"""Logs, metrics and recent activity. `RequestLogMiddleware` stands before every route and `WatchedEngine` behind them."""

from corral.server.observability.logging import logging_to_stderr
from corral.server.observability.requests import Monitor, RequestLogMiddleware
from corral.server.observability.traces import note_error
from corral.server.watched_engine import WatchedEngine

__all__ = ["Monitor", "RequestLogMiddleware", "WatchedEngine", "logging_to_stderr", "note_error"]
