"""Logs, metrics and recent activity. `Recorder` stands before every route and `WatchedEngine` behind them."""

from corral.server.monitoring.engine import WatchedEngine
from corral.server.monitoring.monitor import Monitor
from corral.server.monitoring.output import logging_to_stderr
from corral.server.monitoring.recorder import Recorder
from corral.server.monitoring.traces import note_error

__all__ = ["Monitor", "Recorder", "WatchedEngine", "logging_to_stderr", "note_error"]
