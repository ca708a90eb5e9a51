"""The trace of an HTTP request: what the server notes while it answers, for the log and the metrics."""

import secrets
import time
from dataclasses import dataclass, field

from corral.apis.common.errors import HttpError
from corral.core.events import Done, Event, Started
from corral.core.requests import Request


class Span:
    """One call that a route made to a model, timed by the arrival of its events."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.generates = False
        self.last: Event | None = None
        self.asked_at = self.heard_at = self.started_at = time.perf_counter()

    def observe(self, events: list[Event]) -> None:
        """Note a batch of events. The transport calls this on its own thread."""
        if events:
            self.heard_at = time.perf_counter()
            if self.last is None and isinstance(events[0], Started):
                self.generates, self.started_at = True, self.heard_at
            self.last = events[-1]

    @property
    def done(self) -> Done | None:
        """The call's last event, unless it failed or its client left."""
        return self.last if isinstance(self.last, Done) else None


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
