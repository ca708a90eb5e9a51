"""What is noted of an HTTP request while it is answered."""

import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass, field

from corral.apis.common.errors import HttpError
from corral.core.events import Event, Started
from corral.core.requests import Request
from corral.runtime.transport import Deliver


class Job:
    """One thing that a route asked of a model. It stands between a worker's events and their reader."""

    def __init__(self, model: str, deliver: Deliver) -> None:
        self.model = model
        self._deliver = deliver
        self.generates = False
        self.last: Event | None = None
        self.asked_at = self.heard_at = self.started_at = time.perf_counter()

    def deliver(self, events: list[Event]) -> None:
        if events:
            self.heard_at = time.perf_counter()
            if self.last is None and isinstance(events[0], Started):
                self.generates, self.started_at = True, self.heard_at
            self.last = events[-1]
        self._deliver(events)


@dataclass
class Trace:
    id: str = field(default_factory=lambda: f"req_{secrets.token_hex(10)}")
    arrived_at: float = field(default_factory=time.perf_counter)
    status: int | None = None
    """None while no reply has begun."""
    error: HttpError | None = None
    requests: list[Request] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)


current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def note_error(error: HttpError) -> None:
    if trace := current.get():
        trace.error = error
