"""The local transport: starts and stops worker processes, and carries requests to them and events back.

The `Dispatcher` decides which worker a request is for, and the `ModelScheduler` when that worker starts, runs it and
stops. The supervisor carries their decisions out.
"""

import logging
import math
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

from corral.config.server import Hosting
from corral.core.errors import EngineClosedError, InvalidRequestError, WorkerError
from corral.core.events import Done, Event, Failed
from corral.core.model_info import Forecast, MemoryNeed, ModelFacts
from corral.core.stats import EngineStats, ModelCounters, ModelStatus
from corral.runtime import machine, statuses, worker_handle
from corral.runtime.dispatcher import Dispatcher
from corral.runtime.ipc import (
    Events,
    FilesChanged,
    Loaded,
    LoadFailed,
    LoadModel,
    LoadProgress,
    MemoryEstimate,
    Message,
    Submit,
    Terminating,
)
from corral.runtime.model_scheduler import (
    Action,
    AdmitRequest,
    Grant,
    ModelScheduler,
    StartWorker,
    StopWorker,
)
from corral.runtime.resolver import Identity, ModelResolver, ResolvedModel
from corral.runtime.threads import Call, TimerThread
from corral.runtime.transport import RequestHandle
from corral.runtime.worker_handle import WorkerHandle, estimating, with_name

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_FORKED = "This request belongs to the process that made it, and cannot be read after a fork."
_CLOSED = "This engine is closed. Make a new one."
_CLOSED_MEANWHILE = "The engine was closed before this request could start."
# An aborted request waits this long for its worker to count its usage. A step of a large model can take far longer.
_ABORT_SECONDS = 1.0
_MOST_INTERRUPTED_LOADS = 3


def _atomic(method: Callable[Concatenate["Supervisor", P], T]) -> Callable[Concatenate["Supervisor", P], T]:
    """Keep Ctrl-C from stopping a method halfway, which would leave the lock held or the state torn."""

    @wraps(method)
    def call(self: "Supervisor", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return self._timer.call(partial(method, self, *arguments, **keywords))

    return call


class Supervisor:
    """A `Transport` to worker processes on this machine.

    It is safe from any thread. Only `close` blocks, and no waiting request holds a thread. One lock guards all state;
    of a request's events, only the last takes it. A decision that cannot be carried out costs one worker.
    """

    def __init__(self, hosting: Hosting, resolver: ModelResolver) -> None:
        self._hosting, self._resolver = hosting, resolver
        self._cores = machine.usable_cores()
        self._closed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._scheduler: ModelScheduler[RequestHandle] = ModelScheduler(self._hosting.max_loaded or math.inf)
        self._workers: dict[str, WorkerHandle] = {}
        self._dispatcher = Dispatcher(self._resolver, self._scheduler, self._workers)
        self._running: dict[int, RequestHandle] = {}
        self._abort_deadlines: dict[RequestHandle, float] = {}
        """When each aborted request ends without its usage, if its worker has not answered by then."""
        self._counters: defaultdict[str, ModelCounters] = defaultdict(ModelCounters)
        """Each model's counters, by its name."""
        self._lock = threading.RLock()  # The garbage collector may close the engine at any point.
        self._timer = TimerThread(self._tick)
        self._watch_at = 0.0

    def after_fork(self) -> None:
        """Leave the workers and the requests to the parent. Call this in the child of a fork, which has no threads."""
        inherited = [*self._running.values(), *self._dispatcher.waiting]
        self._start_afresh()
        for handle in inherited:
            handle.over = True
            handle.deliver([Failed.of(InvalidRequestError(_FORKED))])

    @_atomic
    def submit(self, handle: RequestHandle) -> None:
        with self._transaction() as now:
            if self._closed:
                raise EngineClosedError(_CLOSED)
            self._dispatcher.arrive(handle, now)
        if handle.progress:
            self._report_arrival(handle)

    def cancel(self, handle: RequestHandle) -> None:
        """Cancel on the timer thread. This takes no lock, since the garbage collector may call it."""
        if not handle.over:
            self._timer.post(partial(self._cancel, handle))

    def abort(self, handle: RequestHandle) -> None:
        if not handle.over:
            self._timer.post(partial(self._abort, handle))

    def is_loaded(self, resolved: ResolvedModel) -> bool:
        return resolved.model.key in self._workers

    @_atomic
    def unload(self, name: str, identity: Identity | None) -> list[Future[None]]:
        """Retire the workers of a model. Without an `identity`, that is every model of this name."""
        with self._transaction() as now:
            models = {identity} if identity else self._dispatcher.named(name)
            return [worker.gone for worker in self._dispatcher.unload(models, now)]

    @_atomic
    def statuses(self) -> list[ModelStatus]:
        with self._lock:
            return [*statuses.describe(self._scheduler, self._workers, self._dispatcher)]

    def counters(self) -> dict[str, ModelCounters]:
        return dict(self._counters)

    @_atomic
    def request_stats(self) -> list[Future[None]]:
        with self._lock:
            return [one.request_stats() for one in self._workers.values() if one.facts and not one.stopped]

    @_atomic
    def estimate(self, resolved: ResolvedModel) -> AbstractContextManager[Future[Forecast]]:
        with self._lock:
            return estimating(resolved, self._load_message(resolved))

    def close(self) -> None:
        try:
            # An engine that was never used has no thread, and none can be started while Python exits.
            for worker in self._timer.call(self._stop_workers) if self._workers else self._stop_workers():
                worker.child.wait()
        finally:
            self._timer.stop()

    def _stop_workers(self) -> list[WorkerHandle]:
        with self._lock:
            self._closed = True
            self._fail(self._dispatcher.close(), Failed.of(EngineClosedError(_CLOSED_MEANWHILE)))
            workers = list(self._workers.values())
            for worker in workers:
                self._scheduler.dying(worker.key)
                worker.stop()
            return workers

    @contextmanager
    def _transaction(self) -> Iterator[float]:
        """Hold the lock and give the time, and afterwards carry out what the change calls for."""
        with self._lock:
            now = time.monotonic()
            yield now
            self._act(now)

    def _act(self, now: float) -> None:
        actions = self._scheduler.schedule(now)
        self._share_cores()
        for action in actions:
            self._carry_out(action)
        watch_at = self._watch_at if self._workers else math.inf
        self._timer.tick_by(min(self._scheduler.due, watch_at, *self._abort_deadlines.values()))

    def _carry_out(self, action: Action[RequestHandle]) -> None:
        try:
            match action:
                case AdmitRequest(handle):
                    self._admit(handle)
                case StartWorker(handle):
                    self._start(handle.resolved)
                case Grant(key, room):
                    self._workers[key].grant_memory(min(room, self._most_bytes()))
                case StopWorker(key, reason, room_for):
                    if room_for:
                        self._dispatcher.evicted(key, room_for)
                    self._workers[key].stop(reason)
        except Exception:
            # The scheduler takes the action for done, so only the worker's end puts that right.
            log.exception("The supervisor could not carry out %s.", type(action).__name__)
            key = action.key if isinstance(action, Grant | StopWorker) else action.request.model.key
            self._workers[key].child.process.kill()

    def _tick(self) -> None:
        """Schedule again, end the aborts that are overdue, and look for workers that hang."""
        with self._transaction() as now:
            for handle in [one for one, deadline in self._abort_deadlines.items() if deadline <= now]:
                self._end_aborted(handle, now)
            if now >= self._watch_at:
                self._watch_at = now + worker_handle.CHECK_SECONDS
                for key, loaded in self._scheduler.models.items():
                    if loaded.running or loaded.phase not in ("ready", "measured"):
                        self._workers[key].kill_if_hung(loaded.bytes)

    def _share_cores(self) -> None:
        """Divide the cores among the busy models that have no `threads` setting."""
        busy = [self._workers[key] for key, loaded in self._scheduler.models.items() if loaded.running]
        sharing = [worker for worker in busy if not worker.resolved.spec.settings.threads]
        cores = self._cores - sum(worker.threads for worker in busy if worker not in sharing)
        for worker, threads in zip(sharing, machine.share_cores(cores, len(sharing)), strict=True):
            worker.use_threads(threads)

    def _admit(self, handle: RequestHandle) -> None:
        worker = self._workers[handle.model.key]
        if handle.packed:
            self._dispatcher.served(handle, time.monotonic())
            self._running[handle.id] = handle
            worker.child.send(Submit(handle.id, memoryview(handle.packed), handle.tenant))
        else:
            self._timer.post(partial(self._commit_load, handle, worker.facts))

    def _commit_load(self, handle: RequestHandle, facts: ModelFacts | None) -> None:
        """Make a load final. This runs on the timer thread, so an earlier `cancel` comes first."""
        with self._lock:
            if handle.over:
                return
            handle.over = True
        if not (handle.resolved.trial and handle.resolved.trial.save):
            self._finish_load(handle, facts)
            return
        # A busy disk would hold up the timer, and with it an event loop.
        Call(partial(self._save, handle, facts)).start_or_run()

    def _save(self, handle: RequestHandle, facts: ModelFacts | None) -> None:
        try:
            self._resolver.save(handle.resolved)
        except Exception as error:
            # Whatever it is, the trial must end, since it holds back the model's requests.
            self._finish(handle, [Failed.of(error)])
        else:
            self._finish_load(handle, facts)

    def _finish_load(self, handle: RequestHandle, facts: ModelFacts | None) -> None:
        with self._transaction() as now:
            handle.facts = facts
            self._dispatcher.served(handle, now)
            self._release(handle, now)
        handle.deliver([Done()])

    def _finish(self, handle: RequestHandle, events: list[Event]) -> None:
        with self._transaction() as now:
            self._release(handle, now)
        handle.deliver(events)

    def _cancel(self, handle: RequestHandle) -> None:
        with self._transaction() as now:
            if handle.id in self._running:
                self._workers[handle.model.key].cancel(handle)
            if not handle.over:
                self._release(handle, now)

    def _abort(self, handle: RequestHandle) -> None:
        """Have the worker end the request with a `Done`. A request that no worker has yet has used nothing."""
        with self._transaction() as now:
            if handle.id in self._running:
                self._workers[handle.model.key].cancel(handle)
                self._abort_deadlines[handle] = now + _ABORT_SECONDS
            elif not handle.over:
                self._end_aborted(handle, now)

    def _end_aborted(self, handle: RequestHandle, now: float) -> None:
        self._release(handle, now)
        handle.deliver([Done(cancelled=True)])

    def _release(self, handle: RequestHandle, now: float) -> None:
        handle.over = True
        self._running.pop(handle.id, None)
        self._abort_deadlines.pop(handle, None)
        self._dispatcher.leave(handle, now)

    def _fail_waiting(self, key: str, failure: Failed) -> None:
        for handle in [*self._scheduler.waiting.get(key, ())]:
            self._fail([handle], with_name(failure, handle.resolved))

    def _fail(self, handles: Iterable[RequestHandle], failure: Failed) -> None:
        for handle in [one for one in handles if not one.over]:
            last = Done(cancelled=True) if handle in self._abort_deadlines else failure
            self._release(handle, time.monotonic())
            handle.deliver([last])

    def _start(self, resolved: ResolvedModel) -> None:
        key = resolved.model.key
        try:
            load = self._load_message(resolved)
            self._workers[key] = worker = WorkerHandle(
                resolved, self._counters[resolved.file.name], self._on_message, self._ended
            )
        except Exception as error:  # Usually the system is out of descriptors, threads or memory.
            self._scheduler.ended(key, time.monotonic(), crashed=True)
            cause = getattr(error, "strerror", error)
            message = f"No process could be started for {resolved.file.name} ({cause}). Try again."
            self._fail_waiting(key, Failed.of(WorkerError(message)))
            self._timer.tick_by(0)
        else:
            worker.begin(load, self._hosting.hang_timeout, self._cores)

    def _on_message(self, worker: WorkerHandle, message: Message) -> None:
        """Handle a message from a worker, on that worker's reader thread."""
        worker.watchdog.heard = True
        if isinstance(message, EngineStats):
            worker.record_stats(message)
            return
        if not isinstance(message, Events):
            with self._transaction() as now:
                self._follow_load(worker, message, now)
            return
        for request_id, events in message.by_request.items():
            if isinstance(events[-1], Done | Failed):
                self._on_last_events(worker, request_id, events)
            elif handle := self._running.get(request_id):
                handle.deliver(events)

    def _on_last_events(self, worker: WorkerHandle, request_id: int, events: list[Event]) -> None:
        """End a request. If its caller has left already, only its context hears what it used."""
        with self._lock:
            running, cancelled = self._running.get(request_id), worker.cancelled.pop(request_id, None)
        if running:
            self._finish(running, events)
        elif cancelled:
            cancelled.observe(events)

    def _follow_load(self, worker: WorkerHandle, message: Message, now: float) -> None:
        match message:
            case MemoryEstimate(least_bytes, wanted) if (
                least_bytes > self._most_bytes()
                or worker.unpageable_bytes(wanted.memory) > machine.total_bytes()
            ):
                # The model can never fit, so nothing is evicted for it. The worker then refuses in its own words.
                worker.grant_memory(min(self._most_bytes(), machine.total_bytes()))
            case MemoryEstimate(least_bytes, wanted, gpu_needs):
                worker.measured()
                need = MemoryNeed(least_bytes, wanted.memory.total, self._ceiling_bytes())
                self._scheduler.measured(worker.key, need, gpu_needs)
            case LoadProgress(fraction):
                worker.progressed(fraction)
                self._report(worker)
            case Loaded(facts):
                worker.loaded(facts)
                self._report(worker)
                gpu_bytes = {gpu.id: gpu.total for gpu in facts.gpu_memory}
                self._scheduler.loaded(worker.key, facts.memory.total, worker.load_seconds, now, gpu_bytes)
                self._dispatcher.retire_if_unwanted(worker.key, now)
            case LoadFailed(failure):
                worker.refusal = failure
            case FilesChanged():
                worker.files_changed = True
            case Terminating():
                self._scheduler.retire(worker.key, now)

    def _report_arrival(self, handle: RequestHandle) -> None:
        key = handle.model.key
        with self._lock:
            if (loaded := self._scheduler.models.get(key)) and loaded.phase in ("starting", "loading"):
                handle.report("loading", self._workers[key].load_progress)
            elif handle in self._scheduler.waiting.get(key, ()) or handle in self._dispatcher.held:
                handle.report("queued")

    def _report(self, worker: WorkerHandle) -> None:
        for handle in self._scheduler.waiting.get(worker.key, ()):
            handle.report("loading", worker.load_progress)

    def _ended(self, worker: WorkerHandle, how: str) -> None:
        """Fail the requests of a worker whose process has ended, and those that waited for a load that failed."""
        failure = worker.ended(how)
        with self._transaction() as now:
            loaded = self._scheduler.ended(worker.key, now, crashed=worker.crashed)
            del self._workers[worker.key]
            self._fail(loaded.running, failure)
            if worker.was_interrupted:
                self._count_interrupted_load(worker.key, failure)
            elif not (worker.facts or worker.stopped):
                self._fail_waiting(worker.key, failure)
        worker.gone.set_result(None)

    def _count_interrupted_load(self, key: str, failure: Failed) -> None:
        """Let a model's requests wait for a new load, unless they have done so too often."""
        for handle in [*self._scheduler.waiting.get(key, ())]:
            handle.interrupted_loads += 1
            if handle.interrupted_loads >= _MOST_INTERRUPTED_LOADS:
                self._fail([handle], failure)

    def _load_message(self, resolved: ResolvedModel) -> LoadModel:
        held_gpu_bytes: Counter[str] = Counter()
        for loaded in self._scheduler.models.values():
            held_gpu_bytes.update(loaded.gpu_bytes)
        return LoadModel(resolved.spec, self._ceiling_bytes(), dict(held_gpu_bytes))

    def _ceiling_bytes(self) -> int:
        """Return the RAM that one model could have if every other left."""
        held = sum(machine.held_bytes(worker.child.process.pid) for worker in self._workers.values())
        return min(machine.free_bytes(held), self._most_bytes())

    def _most_bytes(self) -> int:
        """Return the limit above which a model is refused. One that only exceeds the free RAM is left to paging."""
        return min(int(self._hosting.memory or sys.maxsize), machine.memory_limit() or sys.maxsize)
