"""The trace of an HTTP request: what the server notes while it answers, for the log and the metrics."""

import secrets
import time
from dataclasses import dataclass, field

from msgspec.structs import astuple

from corral.apis.common.errors import HttpError
from corral.core.events import Done, Event, Started
from corral.core.requests import Request


class Span:
    """One call that a route made to a model, timed by the arrival of its events."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.generates = False
        self.last: Event | None = None
        self.asked_at = self.heard_at = self._first_heard_at = time.perf_counter()

    def observe(self, events: list[Event]) -> None:
        """Note a batch of events. The transport calls this on its own thread, also after the client has left."""
        if events:
            self.heard_at = time.perf_counter()
            if self.last is None:
                self.generates, self._first_heard_at = isinstance(events[0], Started), self.heard_at
            self.last = events[-1]

    @property
    def done(self) -> Done | None:
        """The call's last event, unless it failed, or its worker has yet to hear that its client left."""
        return self.last if isinstance(self.last, Done) else None

    def load_seconds(self, ended_at: float) -> float:
        """Return the time until the model had the call in its queue, or until `ended_at` if it has not answered."""
        if self.last is None:
            return ended_at - self.asked_at
        # Only a generation says when it is queued. For other calls, the worker's own times tell.
        in_worker = sum(astuple(self.done.timings)) if self.done else 0
        return max(min(self._first_heard_at, self.heard_at - in_worker) - self.asked_at, 0)


@dataclass
class Trace:
    """What is known of one HTTP request so far. It lives in the ASGI scope, under `trace`."""

    id: str = field(default_factory=lambda: f"req_{secrets.token_hex(10)}")
    arrived_at: float = field(default_factory=time.perf_counter)
    body_bytes: int = 0
    status: int | None = None
    """The response's status, or None while no response has begun."""
    error: HttpError | None = None
    requests: list[Request] = field(default_factory=list)
    """What the route asked of models, also if it was refused."""
    spans: list[Span] = field(default_factory=list)
