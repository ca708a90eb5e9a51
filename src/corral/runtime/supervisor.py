"""Carries out the rota: starts and stops workers, and passes requests to them and events back."""

import math
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue

from corral.catalog.names import untagged
from corral.config.server import Hosting
from corral.core.errors import InvalidRequestError, WorkerError
from corral.core.events import Done, Event, Failed
from corral.core.model_info import Forecast
from corral.core.stats import EngineStats, ModelCounters, ModelStatus, State
from corral.runtime import machine, worker_handle
from corral.runtime.ipc import (
    Cancel,
    Events,
    Loaded,
    LoadFailed,
    LoadProgress,
    MemoryEstimate,
    Message,
    Submit,
)
from corral.runtime.model_scheduler import (
    AdmitRequest,
    Grant,
    LoadedModel,
    MemoryNeed,
    ModelScheduler,
    StartWorker,
    StopWorker,
)
from corral.runtime.resolver import Identity, ResolvedModel
from corral.runtime.transport import RequestHandle
from corral.runtime.worker_handle import WorkerHandle, forecasting

# MERGED: A thread for what no request sets off: timers, and chores from callers that may not take a lock.


class TimerThread:
    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick = tick
        self._chores: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._next_tick = math.inf
        self._thread: threading.Thread | None = None

    def post(self, chore: Callable[[], None]) -> None:
        """Safe even from the garbage collector."""
        self._chores.put(chore)

    def tick_by(self, moment: float) -> None:
        """Only the earliest moment is kept, so a tick asks for the next. Call it from one thread at a time."""
        if moment < self._next_tick:
            self._next_tick = moment
            self.post(lambda: None)
            if not self._thread:
                self._thread = threading.Thread(target=self._run, name="corral-clock", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        self._chores.put(None)

    def _run(self) -> None:
        while True:
            if (seconds := self._next_tick - time.monotonic()) <= 0:
                self._next_tick = math.inf
                self._tick()
                continue
            with suppress(Empty):
                if not (chore := self._chores.get(timeout=min(seconds, threading.TIMEOUT_MAX))):
                    return
                chore()


# MERGED: What an engine tells about a model that is loaded or on its way.


def survey(
    rota: ModelScheduler[RequestHandle], residents: Mapping[str, WorkerHandle], keys: Mapping[Identity, str]
) -> Iterator[ModelStatus]:
    for key, seat in rota.seats.items():
        resident, state = residents[key], _state(seat)
        names = [name for (name, _), own_key in keys.items() if own_key == key]
        name = resident.name if resident.name in names or not names else names[0]
        yield ModelStatus(
            name,
            state,
            waiting=len(rota.waiting.get(key, ())),
            running=len(seat.running),
            progress=resident.fraction,
            memory_bytes=seat.bytes,
            threads=resident.threads or None,
            expires_at=_expires_at(seat),
            pid=resident.worker.process.pid,
            facts=resident.facts,
            pulse=resident.pulse,
            other_names=tuple(other for other in names if other != name),
        )
    for key, tickets in rota.waiting.items():
        if key not in rota.seats:
            yield ModelStatus(next(iter(tickets)).target.file.name, "queued", waiting=len(tickets))


def _state(seat: LoadedModel[RequestHandle]) -> State:
    match seat.phase:
        case "ready":
            return "busy" if seat.running else "idle"
        case "measured":
            return "queued"
        case "leaving":
            return "unloading"
    return "loading"


def _expires_at(seat: LoadedModel[RequestHandle]) -> float | None:
    if seat.keep_alive == math.inf or seat.phase != "ready":
        return None
    idle_seconds = 0 if seat.running else time.monotonic() - seat.used
    return time.time() - idle_seconds + seat.keep_alive


_CLOSED = "This engine is closed. Make a new one."


class Supervisor:
    """Safe from any thread. Only `close` blocks, and nothing holds a thread while it waits.

    One lock guards all state. A stream's events do not take it, except for the last.
    """

    def __init__(self, hosting: Hosting, on_admit: Callable[[ResolvedModel], None]) -> None:
        """`on_admit` is told of each model that takes a request, which shows that its load has succeeded."""
        self._hosting = hosting
        self._on_admit = on_admit
        self._rota: ModelScheduler[RequestHandle] = ModelScheduler(hosting.max_loaded or math.inf)
        self._residents: dict[str, WorkerHandle] = {}
        self._running: dict[int, RequestHandle] = {}
        self._keys: dict[Identity, str] = {}
        """What each model was last asked for as. A worker that is none of these is out of date."""
        self._counters: defaultdict[str, ModelCounters] = defaultdict(ModelCounters)
        """By the name of the model."""
        self._cores = machine.usable_cores()
        self._lock = threading.RLock()  # The garbage collector may close the engine at any point.
        self._clock = TimerThread(self._tick)
        self._watch_at = 0.0
        self._closed = False

    def submit(self, ticket: RequestHandle) -> None:
        key = ticket.model.key
        with self._changing() as now:
            if self._closed:
                raise InvalidRequestError(_CLOSED)
            old_key, self._keys[ticket.target.identity] = self._keys.get(ticket.target.identity, key), key
            if old_key != key:
                self._dismiss_if_unused(old_key, now)
            if (resident := self._residents.get(key)) and resident.worker.process.poll() is not None:
                self._rota.dying(key)
            self._rota.add(ticket, now)
        if ticket.progress:
            self._report_arrival(ticket)

    def cancel(self, ticket: RequestHandle) -> None:
        """Harmless once the request is over. Takes no lock, since the garbage collector may call it."""
        if not ticket.over:
            self._clock.post(partial(self._cancel, ticket))

    def abort(self, ticket: RequestHandle) -> None:
        if not ticket.over:
            self._clock.post(partial(self._abort, ticket))

    def is_loaded(self, target: ResolvedModel) -> bool:
        return target.model.key in self._residents

    def unload(self, name: str, identity: Identity | None) -> list[Future[None]]:
        """Requests that have already arrived are answered first. Each future is done when a process has ended."""
        with self._changing() as now:
            models = (
                [identity]
                if identity
                else [model for model in self._keys if untagged(model[0]) == untagged(name)]
            )
            keys = {self._keys.get(model) for model in models}
            leaving = [resident for key, resident in self._residents.items() if key in keys]
            for resident in leaving:
                self._rota.dismiss(resident.key, now)
            return [resident.gone for resident in leaving]

    def statuses(self) -> list[ModelStatus]:
        with self._lock:
            return [*survey(self._rota, self._residents, self._keys)]

    def counters(self) -> dict[str, ModelCounters]:
        return dict(self._counters)

    def request_stats(self) -> list[Future[None]]:
        with self._lock:
            return [one.probe() for one in self._residents.values() if one.facts and not one.stopped]

    def estimate(self, target: ResolvedModel) -> AbstractContextManager[Future[Forecast]]:
        with self._lock:
            return forecasting(target.loading, self._ceiling_bytes())

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for key in list(self._rota.waiting):
                self._fail_waiting(key, Failed.of(InvalidRequestError(_CLOSED)))
            residents = list(self._residents.values())
            for resident in residents:
                self._rota.dying(resident.key)
                resident.stop()
        for resident in residents:
            resident.worker.wait()
        self._clock.stop()

    @contextmanager
    def _changing(self) -> Iterator[float]:
        """Gives the time, and afterwards does what the change calls for."""
        with self._lock:
            now = time.monotonic()
            yield now
            self._act(now)

    def _act(self, now: float) -> None:
        actions = self._rota.plan(now)
        self._share_cores()
        for action in actions:
            match action:
                case AdmitRequest(ticket):
                    self._admit(ticket)
                case StartWorker(ticket):
                    self._start(ticket.target)
                case Grant(key, room):
                    self._residents[key].proceed(min(room, self._most_bytes()))
                case StopWorker(key, reason):
                    self._residents[key].stop(reason)
        self._clock.tick_by(min(self._rota.due, self._watch_at if self._residents else math.inf))

    def _tick(self) -> None:
        with self._changing() as now:
            if now >= self._watch_at:
                self._watch_at = now + worker_handle.CHECK_SECONDS
                for key, seat in self._rota.seats.items():
                    if seat.running or seat.phase not in ("ready", "measured"):
                        self._residents[key].watch(seat.bytes)

    def _share_cores(self) -> None:
        busy = [self._residents[key] for key, seat in self._rota.seats.items() if seat.running]
        sharing = [resident for resident in busy if not resident.target.loading.settings.threads]
        cores = self._cores - sum(resident.threads for resident in busy if resident not in sharing)
        for resident, threads in zip(sharing, machine.share_cores(cores, len(sharing)), strict=True):
            resident.use_threads(threads)

    def _admit(self, ticket: RequestHandle) -> None:
        resident = self._residents[ticket.model.key]
        self._on_admit(ticket.target)
        if ticket.packed:
            self._running[ticket.id] = ticket
            resident.worker.send(Submit(ticket.id, ticket.packed, ticket.tenant))
        else:
            ticket.facts = resident.facts
            self._clock.post(partial(self._finish, ticket, [Done()]))

    def _finish(self, ticket: RequestHandle, events: list[Event]) -> None:
        with self._changing() as now:
            self._release(ticket, now)
        ticket.deliver(events)

    def _cancel(self, ticket: RequestHandle) -> None:
        with self._changing() as now:
            if ticket.id in self._running:
                self._residents[ticket.model.key].worker.send(Cancel(ticket.id))
            self._release(ticket, now)

    def _abort(self, ticket: RequestHandle) -> None:
        """A worker answers `Cancel` with `Done`. A request that no worker has yet has used nothing."""
        with self._changing() as now:
            if ticket.id in self._running:
                self._residents[ticket.model.key].worker.send(Cancel(ticket.id))
            elif not ticket.over:
                self._release(ticket, now)
                ticket.deliver([Done(cancelled=True)])

    def _release(self, ticket: RequestHandle, now: float) -> None:
        ticket.over = True
        self._running.pop(ticket.id, None)
        self._rota.remove(ticket, now)

    def _fail_waiting(self, key: str, failure: Failed) -> None:
        self._fail([*self._rota.waiting.get(key, ())], failure)

    def _fail(self, tickets: Iterable[RequestHandle], failure: Failed) -> None:
        for ticket in tickets:
            self._release(ticket, time.monotonic())
            ticket.deliver([failure])

    def _start(self, target: ResolvedModel) -> None:
        key = target.model.key
        try:
            self._residents[key] = resident = WorkerHandle(
                target, self._counters[target.file.name], self._hear, self._ended
            )
        except OSError as error:
            self._rota.ended(key, time.monotonic(), crashed=True)
            message = f"No process could be started for {target.file.name} ({error.strerror}). Try again."
            self._fail_waiting(key, Failed.of(WorkerError(message)))
            self._clock.tick_by(0)
        else:
            resident.begin(self._ceiling_bytes(), self._hosting.hang_timeout, self._cores)

    def _hear(self, resident: WorkerHandle, message: Message) -> None:
        resident.watchdog.heard = True
        if isinstance(message, EngineStats):
            resident.pulsed(message)
            return
        if not isinstance(message, Events):
            with self._changing() as now:
                self._follow_load(resident, message, now)
            return
        for ticket_id, events in message.by_request.items():
            if ticket := self._running.get(ticket_id):
                if isinstance(events[-1], Done | Failed):
                    self._finish(ticket, events)
                else:
                    ticket.deliver(events)

    def _follow_load(self, resident: WorkerHandle, message: Message, now: float) -> None:
        match message:
            case MemoryEstimate(least_bytes, wanted) if (
                least_bytes > self._most_bytes()
                or resident.unpageable_bytes(wanted.memory) > machine.total_bytes()
            ):
                # It refuses in its own words, and nothing is evicted.
                resident.proceed(min(self._most_bytes(), machine.total_bytes()))
            case MemoryEstimate(least_bytes, wanted):
                resident.measured()
                need = MemoryNeed(least_bytes, wanted.memory.total, self._ceiling_bytes())
                self._rota.measured(resident.key, need)
            case LoadProgress(fraction):
                resident.progressed(fraction)
                self._report(resident)
            case Loaded(facts):
                resident.loaded(facts)
                self._report(resident)
                self._rota.loaded(resident.key, facts.memory.total, resident.load_seconds, now)
                self._dismiss_if_unused(resident.key, now)
            case LoadFailed(failure):
                resident.refusal = failure

    def _report_arrival(self, ticket: RequestHandle) -> None:
        key = ticket.model.key
        with self._lock:
            if (seat := self._rota.seats.get(key)) and seat.phase in ("starting", "loading"):
                ticket.report("loading", self._residents[key].fraction)
            elif ticket in self._rota.waiting.get(key, ()):
                ticket.report("queued")

    def _report(self, resident: WorkerHandle) -> None:
        for ticket in self._rota.waiting.get(resident.key, ()):
            ticket.report("loading", resident.fraction)

    def _ended(self, resident: WorkerHandle, how: str) -> None:
        failure = resident.ended(how)
        with self._changing() as now:
            seat = self._rota.ended(resident.key, now, crashed=resident.crashed)
            del self._residents[resident.key]
            self._fail(seat.running, failure)
            if not (resident.facts or resident.stopped):
                self._fail_waiting(resident.key, failure)
        resident.gone.set_result(None)

    def _dismiss_if_unused(self, key: str, now: float) -> None:
        if key not in self._keys.values():
            self._rota.dismiss(key, now)

    def _ceiling_bytes(self) -> int:
        held = sum(machine.held_bytes(resident.worker.process.pid) for resident in self._residents.values())
        return min(machine.free_bytes(held), self._most_bytes())

    def _most_bytes(self) -> int:
        """A model that needs more is refused. One that only exceeds what is free is left to the system's paging."""
        return min(int(self._hosting.memory or sys.maxsize), machine.memory_limit() or sys.maxsize)
