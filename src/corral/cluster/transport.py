"""The transport that carries a cluster's requests from the ingress to its replicas, through Ray Serve."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import astuple, replace
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from corral.cluster.config import FIXED_MODEL
from corral.cluster.prefix_affinity import PrefixHashes, prefix_hashes
from corral.cluster.replica import Report
from corral.core.errors import InvalidRequestError, WorkerError
from corral.core.events import Done, Event, Failed, Started
from corral.core.model_info import Forecast
from corral.core.stats import EngineStats, ModelCounters, ModelStatus
from corral.runtime import ipc
from corral.runtime.resolver import Identity, ResolvedModel
from corral.runtime.transport import RequestHandle, RetryableError

log = logging.getLogger(__name__)

_CUT_OFF = "The replica that ran this request died in the middle of the reply."
_CLOSED = "The cluster was stopped before the reply was complete."
_BROADCAST_SECONDS = 5
_EVENTS: msgspec.msgpack.Decoder[list[Event]] = msgspec.msgpack.Decoder(list[Event])
_COUNTERS = ("loads", "load_seconds", "crashes", "restarts", "prompt_tokens", "reply_tokens", "busy_seconds")


@dataclass
class _Relay:
    """One request on its way to a replica and back."""

    handle: RequestHandle
    id: str = field(default_factory=secrets.token_hex)
    """The name by which an abort finds the request on its replica."""
    task: asyncio.Task[None] = field(init=False)
    aborting: asyncio.Task[None] | None = None
    is_on_replica: bool = False
    """Whether the replica of the current attempt has sent an event, and so knows the request."""
    has_caller: bool = True

    def deliver(self, events: list[Event]) -> None:
        """Pass events to the caller. Once that has left, only the request's context hears what it used."""
        self.handle.over |= isinstance(events[-1], Done | Failed)
        (self.handle.deliver if self.has_caller else self.handle.observe)(events)

    def call_soon(self, function: Callable[[], object]) -> None:
        """Call a function on the relay's event loop, from any thread."""
        with suppress(RuntimeError):  # The loop has closed.
            self.task.get_loop().call_soon_threadsafe(function)


class RayTransport:
    """A `Transport` to the replicas of one model, which is always loaded. Use it on the ingress's event loop.

    A request whose replica dies gets a second attempt and no third, since it may be what brings replicas down. If
    output has been delivered by then, only the caller knows whether that is harmless: it gets a `RetryableError`.
    """

    def __init__(self) -> None:
        self._relays: dict[RequestHandle, _Relay] = {}
        self._stats: ClusterStats | None = None
        self._collecting: Future[None] | None = None

    async def connect(self, name: str, replicas: DeploymentHandle) -> None:
        """Wait for the first replica, and repeat the warnings of its load."""
        self._replicas, self._run = replicas, replicas.options(method_name="run", stream=True)
        first: Report = await replicas.report.remote()
        for warning in first.warnings:
            log.warning("%s", warning)
        self._stats = ClusterStats(name, first)
        await self._collect_reports()

    def submit(self, handle: RequestHandle) -> None:
        if not handle.packed:
            assert self._stats
            handle.facts = self._stats.facts
            handle.deliver([Done()])
            return
        relay = self._relays[handle] = _Relay(handle)
        relay.task = asyncio.create_task(self._relay(relay))
        relay.task.add_done_callback(partial(self._end, handle))

    def cancel(self, handle: RequestHandle) -> None:
        if relay := self._relays.get(handle):
            relay.has_caller = False
            relay.call_soon(partial(self.abort, handle))

    def abort(self, handle: RequestHandle) -> None:
        if handle.over or not (relay := self._relays.get(handle)) or relay.task.done() or relay.aborting:
            return
        if relay.is_on_replica:
            relay.aborting = asyncio.create_task(self._abort_on_replica(relay))
        else:
            relay.task.cancel()
            relay.deliver([Done(cancelled=True)])

    def is_loaded(self, resolved: ResolvedModel) -> bool:
        return self._stats is not None

    def estimate(self, resolved: ResolvedModel) -> AbstractContextManager[Future[Forecast]]:
        raise InvalidRequestError(FIXED_MODEL)

    def unload(self, name: str, identity: Identity | None) -> list[Future[None]]:
        raise InvalidRequestError(FIXED_MODEL)

    def statuses(self) -> list[ModelStatus]:
        # A relay outlasts its request, since Ray closes a stream some time after its last item.
        running = sum(not handle.over for handle in list(self._relays))
        return [self._stats.status(running)] if self._stats else []

    def counters(self) -> dict[str, ModelCounters]:
        return {self._stats.name: self._stats.counters} if self._stats else {}

    def request_stats(self) -> list[Future[None]]:
        if self._stats and (not self._collecting or self._collecting.done()):
            self._collecting = asyncio.run_coroutine_threadsafe(
                self._collect_reports(), asyncio.get_running_loop()
            )
        return [self._collecting] if self._collecting else []

    def close(self) -> None:
        for relay in list(self._relays.values()):
            relay.deliver([_failure(_CLOSED)])
            relay.call_soon(relay.task.cancel)

    async def _relay(self, relay: _Relay) -> None:
        """Deliver a request's events, from a second replica if the first dies before it has given any output."""
        may_retry, has_started = relay.handle.context.may_retry, False
        while True:
            has_output = relay.is_on_replica = False
            async with aclosing(self._attempt(relay)) as batches:
                async for events in batches:
                    relay.is_on_replica = True
                    death = events.pop() if _is_death(events[-1]) else None
                    has_output |= any(not isinstance(event, Started) for event in events)
                    if news := [one for one in events if not (has_started and isinstance(one, Started))]:
                        has_started = True
                        relay.deliver(news)
            if not isinstance(death, Failed):
                return
            log.warning("A replica failed while it held a request: %s", death.message)
            if relay.aborting:
                relay.deliver([Done(cancelled=True)])
                return
            if has_output:
                kind = RetryableError if may_retry else WorkerError
                relay.deliver([Failed.of(kind(f"{_CUT_OFF} {death.message}"))])
                return
            if not may_retry:
                relay.deliver([death])
                return
            may_retry = False

    async def _attempt(self, relay: _Relay) -> AsyncGenerator[list[Event]]:
        """Run a request on one replica. The last event is `Done` or `Failed`."""
        handle = relay.handle
        response = self._run.remote(relay.id, handle.packed, handle.tenant, hashes=_prefix_hashes(handle))
        try:
            async for packed in response:
                yield _EVENTS.decode(packed)
        except (RayError, RayServeException) as error:
            cause = type(error).__name__
            yield [_failure(f"No replica could answer ({cause}). Send the request again shortly.")]
        except asyncio.CancelledError:
            response.cancel()
            raise

    def _end(self, handle: RequestHandle, task: asyncio.Task[None]) -> None:
        relay = self._relays.pop(handle)
        if not task.cancelled() and (error := task.exception()):
            log.error("A request could not be passed on.", exc_info=error)
            relay.deliver([_failure(f"The request could not be passed on ({type(error).__name__}).")])

    async def _abort_on_replica(self, relay: _Relay) -> None:
        """Have the request's worker end it. Ray Serve cannot address one replica, so all are asked."""
        with suppress(TimeoutError):
            await self._broadcast("abort", relay.id)
        # A broadcast misses a replica that is draining. The request then ends without its usage.
        if not (await asyncio.wait([relay.task], timeout=_BROADCAST_SECONDS))[0]:
            relay.task.cancel()
            relay.deliver([Done(cancelled=True)])

    async def _collect_reports(self) -> None:
        assert self._stats
        with suppress(TimeoutError):
            self._stats.update([one for one in await self._broadcast("report") if isinstance(one, Report)])

    async def _broadcast(self, method: str, *arguments: object) -> list[object]:
        """Call a method of every replica, and return each one's result or exception."""
        try:
            response = self._replicas.broadcast(method, *arguments)
            return list(await response.results_async(timeout_s=_BROADCAST_SECONDS, return_exceptions=True))
        except RayServeException:  # There is no replica.
            return []


class ClusterStats:
    """The replicas' figures, added up as those of one model."""

    def __init__(self, name: str, first: Report) -> None:
        self.name = name
        self.facts = next(status.facts for status in first.statuses if status.facts)
        """The facts of one replica, which stand for all."""
        self._living = first.statuses
        self._counters: dict[str, list[ModelCounters]] = {}
        """The counters of each replica. Those of dead replicas stay, so that no counter falls."""

    def update(self, reports: list[Report]) -> None:
        self._living = [status for report in reports for status in report.statuses if status.facts]
        self._counters |= {report.replica: report.counters for report in reports}

    @property
    def counters(self) -> ModelCounters:
        every = [one for counters in self._counters.values() for one in counters]
        sums: dict[str, Any] = {name: sum(getattr(one, name) for one in every) for name in _COUNTERS}
        return ModelCounters(**sums)

    def status(self, running: int) -> ModelStatus:
        living = self._living
        kv_tokens = sum(one.facts.kv_tokens for one in living if one.facts)
        return ModelStatus(
            self.name,
            ("busy" if running else "idle") if living else "loading",
            running=running,
            progress=1,
            memory_bytes=sum(one.memory_bytes for one in living),
            resident_bytes=sum(one.resident_bytes for one in living),
            threads=sum(one.threads or 0 for one in living),
            facts=replace(self.facts, kv_tokens=kv_tokens),
            pulse=EngineStats(*map(sum, zip(*(astuple(one.pulse) for one in living), strict=True))),
        )


def _prefix_hashes(handle: RequestHandle) -> PrefixHashes:
    try:
        return prefix_hashes(ipc.unpack_request(handle.packed))
    except (msgspec.DecodeError, RecursionError):  # The worker says what is wrong.
        return []


def _failure(message: str) -> Failed:
    return Failed.of(WorkerError(message))


def _is_death(event: Event) -> bool:
    """Tell whether an event reports the death of a replica, or of its worker process."""
    return isinstance(event, Failed) and event.error == WorkerError.__name__
