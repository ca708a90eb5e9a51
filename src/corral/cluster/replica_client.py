"""The ingress's end of the replicas. They stand where a single server has its worker processes."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from contextlib import aclosing, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import astuple, replace
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from corral.cluster.prefix_affinity import PrefixHashes, prefix_hashes
from corral.cluster.replica import Report
from corral.config.server import Hosting
from corral.core.errors import WorkerError
from corral.core.events import Done, Event, Failed, Started
from corral.core.stats import EngineStats, ModelCounters, ModelStatus
from corral.runtime import ipc
from corral.runtime.supervisor import Supervisor
from corral.runtime.transport import RequestHandle

# MERGED: The replicas' figures, added up as those of one model.


_COUNTERS = ("loads", "load_seconds", "crashes", "restarts", "prompt_tokens", "reply_tokens")


class ClusterStats:
    def __init__(self, name: str, first: Report) -> None:
        self.name = name
        self.facts = next(status.facts for status in first.statuses if status.facts)
        """One replica's."""
        self._living = first.statuses
        self._vitals: dict[str, list[ModelCounters]] = {}
        """By replica. Those of the dead stay, so that no counter falls."""

    def take(self, reports: list[Report]) -> None:
        self._living = [status for report in reports for status in report.statuses if status.facts]
        self._vitals |= {report.replica: report.vitals for report in reports}

    @property
    def vitals(self) -> ModelCounters:
        every = [one for vitals in self._vitals.values() for one in vitals]
        sums: dict[str, Any] = {name: sum(getattr(one, name) for one in every) for name in _COUNTERS}
        return ModelCounters(**sums)

    def status(self, running: int) -> ModelStatus:
        living = self._living
        pool = sum(one.facts.kv_tokens for one in living if one.facts)
        return ModelStatus(
            self.name,
            ("busy" if running else "idle") if living else "loading",
            running=running,
            progress=1,
            memory_bytes=sum(one.memory_bytes for one in living),
            threads=sum(one.threads or 0 for one in living),
            facts=replace(self.facts, kv_tokens=pool),
            pulse=EngineStats(*map(sum, zip(*(astuple(one.pulse) for one in living), strict=True))),
        )


# MERGED: A request gets a second try and no third, since it may be what brings its replicas down.


class RetryBudget:
    def __init__(self) -> None:
        self._is_spent = False

    def take_second(self) -> bool:
        was_spent, self._is_spent = self._is_spent, True
        return not was_spent


shared: ContextVar[RetryBudget] = ContextVar("tries")
"""Set by a door that may itself send a request again."""


log = logging.getLogger(__name__)

CUT_OFF = "The replica that ran this request died in the middle of the reply."
_CLOSED = "The cluster was stopped before the reply was complete."
_REPORT_SECONDS = 5
_EVENTS: msgspec.msgpack.Decoder[list[Event]] = msgspec.msgpack.Decoder(list[Event])


class RayTransport(Supervisor):
    """`submit` and `probe` are called on the doors' event loop."""

    def __init__(self) -> None:
        super().__init__(Hosting())
        self._relays: dict[RequestHandle, asyncio.Task[None]] = {}
        self._census: ClusterStats | None = None
        self._counting: Future[None] | None = None

    async def connect(self, name: str, handle: DeploymentHandle) -> None:
        """Waits for the first replica."""
        self._handle, self._run = handle, handle.options(method_name="run", stream=True)
        first: Report = await handle.report.remote()
        for warning in first.warnings:
            log.warning("%s", warning)
        self._census = ClusterStats(name, first)
        await self._count()

    def submit(self, ticket: RequestHandle) -> None:
        assert self._census
        if not ticket.packed:
            ticket.facts = self._census.facts
            ticket.deliver([Done()])
            return
        self._relays[ticket] = asyncio.create_task(self._relay(ticket))
        self._relays[ticket].add_done_callback(partial(self._end, ticket))

    def cancel(self, ticket: RequestHandle) -> None:
        if relay := self._relays.get(ticket):
            with suppress(RuntimeError):  # The loop has closed.
                relay.get_loop().call_soon_threadsafe(relay.cancel)

    def statuses(self) -> list[ModelStatus]:
        return [self._census.status(running=len(self._relays))] if self._census else []

    def probe(self) -> list[Future[None]]:
        if self._census and (not self._counting or self._counting.done()):
            self._counting = asyncio.run_coroutine_threadsafe(self._count(), asyncio.get_running_loop())
        return [self._counting] if self._counting else []

    def close(self) -> None:
        for ticket in list(self._relays):
            ticket.deliver([_failure(_CLOSED)])
            self.cancel(ticket)
        super().close()

    def _end(self, ticket: RequestHandle, relay: asyncio.Task[None]) -> None:
        del self._relays[ticket]
        if not relay.cancelled() and (error := relay.exception()):
            log.error("A request could not be passed on.", exc_info=error)
            ticket.deliver([_failure(f"The request could not be passed on ({type(error).__name__}).")])

    async def _count(self) -> None:
        assert self._census
        try:
            asked = self._handle.broadcast("report")
            answers = await asked.results_async(timeout_s=_REPORT_SECONDS, return_exceptions=True)
        except TimeoutError:
            return
        except RayServeException:  # There is none.
            answers = []
        self._census.take([answer for answer in answers if isinstance(answer, Report)])
        self.vitals[self._census.name] = self._census.vitals

    async def _relay(self, ticket: RequestHandle) -> None:
        own, has_started = shared.get(RetryBudget()), False
        while True:
            has_output = False
            async with aclosing(self._try(ticket)) as bunches:
                async for events in bunches:
                    death = events.pop() if _is_death(events[-1]) else None
                    has_output |= any(not isinstance(event, Started) for event in events)
                    if news := [one for one in events if not (has_started and isinstance(one, Started))]:
                        has_started = True
                        ticket.deliver(news)
            if not isinstance(death, Failed):
                return
            log.warning("A replica failed while it held a request: %s", death.message)
            if has_output or not own.take_second():
                ticket.deliver([_failure(f"{CUT_OFF} {death.message}") if has_output else death])
                return

    async def _try(self, ticket: RequestHandle) -> AsyncGenerator[list[Event]]:
        """The last event is `Done` or `Failed`."""
        response = self._run.remote(ticket.packed, ticket.tenant, trail=_trail(ticket))
        try:
            async for packed in response:
                yield _EVENTS.decode(packed)
        except (RayError, RayServeException) as error:
            cause = type(error).__name__
            yield [_failure(f"No replica could answer ({cause}). Send the request again shortly.")]
        except asyncio.CancelledError:
            response.cancel()
            raise


def _trail(ticket: RequestHandle) -> PrefixHashes:
    try:
        return prefix_hashes(ipc.unpack_request(ticket.packed))
    except (msgspec.DecodeError, RecursionError):  # The worker says what is wrong.
        return []


def _failure(message: str) -> Failed:
    return Failed.of(WorkerError(message))


def _is_death(event: Event) -> bool:
    """Of a replica, or of its worker process."""
    return isinstance(event, Failed) and event.error == WorkerError.__name__
