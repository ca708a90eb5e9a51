"""Logs, metrics and recent activity. `Recorder` stands before every route and `WatchedEngine` behind them."""

from corral.server.monitoring.monitor import Monitor
from corral.server.observability.logging import logging_to_stderr
from corral.server.observability.requests import Recorder
from corral.server.observability.traces import note_error
from corral.server.watched_engine import WatchedEngine

__all__ = ["Monitor", "Recorder", "WatchedEngine", "logging_to_stderr", "note_error"]
