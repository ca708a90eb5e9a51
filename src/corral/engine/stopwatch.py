"""Times one request's wait, prompt and reply. It is told nothing once the reply has begun."""

import time

from corral.core.events import Timings


class RequestTimer:
    def __init__(self) -> None:
        self.replying = False
        self._queued_at = time.perf_counter()
        self._started_at: float | None = None
        self._prompted_at = self._queued_at

    def after_step(self, started_at: float, *, replying: bool) -> None:
        """Of a step that computed some of the request's prompt."""
        self._started_at = self._started_at or started_at
        self._prompted_at, self.replying = time.perf_counter(), replying

    def timings(self) -> Timings:
        started_at = self._started_at or self._queued_at
        return Timings(
            started_at - self._queued_at,
            self._prompted_at - started_at,
            time.perf_counter() - self._prompted_at,
        )
