"""The server's engine. It notes what each route asks of it, so that no dialect has to."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager

from corral.client.base import KeepAlive, Model
from corral.client.streams import Closed
from corral.core.events import Event
from corral.core.requests import Request
from corral.core.stats import ModelCounters
from corral.runtime.transport import RequestHandle
from corral.server.middleware import SharedEngine
from corral.server.observability import traces

# A worker answers between two steps. One that is in a long step is described as it was before.
_PULSE_SECONDS = 0.25


class WatchedEngine(SharedEngine):
    on_work: Callable[[], None] | None = None
    """Called on the event loop, whenever a route has asked something of a model."""

    def events(
        self, model: Model, request: Request, closed: Closed | None = None, *, keep_alive: KeepAlive = None
    ) -> AsyncGenerator[Event]:
        if trace := traces.current.get():
            trace.requests.append(request)
        return super().events(model, request, closed, keep_alive=keep_alive)

    @contextmanager
    def _submitted(self, ticket: RequestHandle, closed: Closed | None = None) -> Iterator[None]:
        if trace := traces.current.get():
            trace.jobs.append(job := traces.Job(ticket.target.file.name, ticket.deliver))
            ticket.deliver = job.deliver
        with super()._submitted(ticket, closed):
            if trace and self.on_work:
                self.on_work()
            yield

    async def take_pulses(self) -> None:
        """Brings `status` and `vitals` up to date."""
        if answers := [asyncio.wrap_future(answer) for answer in self._workers.probe()]:
            await asyncio.wait(answers, timeout=_PULSE_SECONDS)

    def vitals(self) -> dict[str, ModelCounters]:
        return dict(self._workers.vitals)
