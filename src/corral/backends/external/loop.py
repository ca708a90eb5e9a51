"""The step loop of an external backend. Each request waits for it on a thread, and a step passes on what came."""

import logging
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from corral.backends.external.connection import Connection
from corral.core.errors import CorralError, WorkerError
from corral.core.events import Done, Event, Failed

log = logging.getLogger(__name__)

# This is how late a new request or a cancel may be noticed.
_WAIT_SECONDS = 0.02


class UnstreamedError(Exception):
    """The backend has no PredictStream."""


class Calls:
    """One request's calls, which are made one after the other and can be cancelled from another thread."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._current: Any = None
        self._cancelled = False

    def unary(self, method: str, message: Any) -> Any:
        try:
            return self._start(method, message).result()
        except grpc.FutureCancelledError:
            raise CancelledError from None
        except grpc.RpcError as error:
            raise self._connection.failure(error, method) from None

    def stream(self, message: Any) -> Generator[Any]:
        """Closing it cancels the call."""
        call = self._start("PredictStream", message)
        has_begun = False
        try:
            for reply in call:
                has_begun = True
                yield reply
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED and not has_begun:
                raise UnstreamedError from None
            raise self._connection.failure(error, "PredictStream") from None
        finally:
            call.cancel()

    def _start(self, method: str, message: Any) -> Any:
        if not self._cancelled:
            self._current = self._connection.call(method, message)
        if self._cancelled:  # Again, since it may have come meanwhile.
            self.cancel()
            raise CancelledError
        return self._current

    def cancel(self) -> None:
        self._cancelled = True
        if self._current:
            self._current.cancel()


Job = Callable[[Calls], Iterator[Event]]
"""Its last event is `Done`."""


class CallLoop:
    brisk = False

    def __init__(self, connection: Connection, parallel: int) -> None:
        self._connection = connection
        self._threads = ThreadPoolExecutor(parallel)
        self._running: dict[int, Calls] = {}
        self._arrived: SimpleQueue[tuple[int, Event]] = SimpleQueue()

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def start(self, request_id: int, job: Job) -> None:
        calls = self._running[request_id] = Calls(self._connection)
        self._threads.submit(self._run, request_id, job, calls)

    def _run(self, request_id: int, job: Job, calls: Calls) -> None:
        try:
            for event in job(calls):
                self._arrived.put((request_id, event))
        except CancelledError:
            pass
        except CorralError as error:
            self._arrived.put((request_id, Failed.of(error)))
        except Exception as error:  # A bug or a senseless reply, which only this request need suffer.
            log.exception("A reply could not be read.")
            self._arrived.put((request_id, Failed.of(WorkerError(f"The reply could not be read: {error!r}"))))

    def cancel(self, request_id: int) -> None:
        if calls := self._running.pop(request_id, None):
            calls.cancel()

    def step(self) -> list[tuple[int, Event]]:
        arrived = []
        with suppress(Empty):
            arrived.append(self._arrived.get(timeout=_WAIT_SECONDS))
        arrived += [self._arrived.get() for _ in range(self._arrived.qsize())]
        wanted = [(request_id, event) for request_id, event in arrived if request_id in self._running]
        for request_id, event in wanted:
            if isinstance(event, Done | Failed):
                del self._running[request_id]
        return wanted

    def close(self) -> None:
        self._connection.close()
