"""The step loop of an external backend. Each request waits for it on a thread, and a step passes on what came."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import NamedTuple

from corral.backends.external.calls import Calls
from corral.backends.external.client import Connection
from corral.core.errors import CorralError, WorkerError
from corral.core.events import Done, Event, Failed
from corral.engine.sched.queue import FairShare

log = logging.getLogger(__name__)

# This is how late a new request or a cancel may be noticed.
_WAIT_SECONDS = 0.02

Work = Callable[[Calls], Iterator[Event]]
"""Its last event is `Done`."""


class Job(NamedTuple):
    tenant: str
    work: Work


class CallLoop:
    brisk = False

    def __init__(self, connection: Connection, parallel: int) -> None:
        self._connection, self._parallel = connection, parallel
        self._threads = ThreadPoolExecutor(parallel)
        self.waiting: dict[int, Job] = {}
        self._running: dict[int, tuple[str, Calls]] = {}
        self._order = FairShare()
        self._arrived: SimpleQueue[tuple[int, Event]] = SimpleQueue()

    @property
    def busy(self) -> bool:
        return bool(self._running or self.waiting)

    def start(self, request_id: int, job: Job) -> None:
        self.waiting[request_id] = job

    def cancel(self, request_id: int) -> None:
        self.waiting.pop(request_id, None)
        if request_id in self._running:
            _, calls = self._running.pop(request_id)
            calls.cancel()

    def step(self) -> list[tuple[int, Event]]:
        while self.waiting and len(self._running) < self._parallel:
            self._run_next()
        try:
            arrived = [self._arrived.get(timeout=_WAIT_SECONDS)]
        except Empty:
            self._connection.waited(_WAIT_SECONDS)
            return []
        arrived += [self._arrived.get() for _ in range(self._arrived.qsize())]
        wanted = [(request_id, event) for request_id, event in arrived if request_id in self._running]
        for request_id, event in wanted:
            if isinstance(event, Done | Failed):
                del self._running[request_id]
        return wanted

    def _run_next(self) -> None:
        held = Counter(tenant for tenant, _ in self._running.values())
        tenant = self._order.next((job.tenant for job in self.waiting.values()), held)
        request_id = next(one for one, job in self.waiting.items() if job.tenant == tenant)
        work = self.waiting.pop(request_id).work
        self._order.end_turn(tenant)
        self._running[request_id] = tenant, (calls := Calls(self._connection))
        self._threads.submit(self._run, request_id, work, calls)

    def _run(self, request_id: int, work: Work, calls: Calls) -> None:
        try:
            for event in work(calls):
                self._arrived.put((request_id, event))
        except CancelledError:
            pass
        except CorralError as error:
            self._arrived.put((request_id, Failed.of(error)))
        except Exception as error:  # A bug or a senseless reply, which only this request need suffer.
            log.exception("A reply could not be read.")
            self._arrived.put((request_id, Failed.of(WorkerError(f"The reply could not be read: {error!r}"))))

    def close(self) -> None:
        self._connection.close()
