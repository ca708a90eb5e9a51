"""Times the stages of a request in a step loop."""

import time

from corral.core.events import Timings


class RequestTimer:
    """Times one request's wait in the queue, its prefill and its decode."""

    def __init__(self) -> None:
        self.replying = False
        """Whether the reply has begun. From then on, `after_step` is no longer called."""
        self._queued_at = time.perf_counter()
        self._started_at: float | None = None
        self._prefilled_at = self._queued_at

    def after_step(self, started_at: float, *, replying: bool) -> None:
        """Record a step that has just computed some of the request's prompt."""
        self._started_at = self._started_at or started_at
        self._prefilled_at, self.replying = time.perf_counter(), replying

    def timings(self) -> Timings:
        """Return the times so far. The phase that a cancelled request was in lasts until now."""
        now = time.perf_counter()
        started_at = self._started_at or now
        prefilled_at = self._prefilled_at if self.replying else now
        return Timings(
            queue_seconds=started_at - self._queued_at,
            prompt_seconds=prefilled_at - started_at,
            reply_seconds=now - prefilled_at,
        )
