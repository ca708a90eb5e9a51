"""The worker process. One thread reads requests, others prepare them, and the main one steps the model."""

import gc
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import IO, Any, NoReturn

from corral.backends.base import Backend
from corral.backends.registry import loader_for
from corral.chat.images import load as image_sources
from corral.core.errors import CorralError, InvalidRequestError, WorkerError
from corral.core.events import Delta, Done, Event, Failed, Started
from corral.runtime import ipc, machine
from corral.runtime.ipc import (
    Cancel,
    Events,
    GetStats,
    GrantMemory,
    Loaded,
    LoadFailed,
    LoadModel,
    LoadProgress,
    Log,
    MemoryEstimate,
    Message,
    Submit,
    Unload,
    UseThreads,
)

# MERGED: A worker's events and log lines on their way to the parent.


# Each message wakes the parent and its client, which then take a core from the model. So the middle of a fast
# stream goes out in bunches, still more often than the eye can tell.
_BUNCH_SECONDS = 0.05
_OPENING_DELTAS = 8
_HEARTBEAT_SECONDS = 1


class OutputBuffer(logging.Handler):
    """`put` and `send_held` belong to the step loop's thread."""

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__()
        self._pipe = pipe
        self._writing = threading.Lock()
        self._held: dict[int, list[Event]] = {}
        self._opening: dict[int, int] = {}
        """For each reply that is just starting, how many more deltas go out at once."""
        self._sent_at = self._put_at = 0.0

    def put(self, events: Iterable[tuple[int, Event]], *, decode_only: bool = False) -> None:
        """`decode_only`: the next step will be about as short as the last, so these may wait for it."""
        now = time.monotonic()
        next_chance = now + (now - self._put_at)
        may_wait = decode_only and next_chance - self._sent_at < _BUNCH_SECONDS
        self._put_at = now
        for request_id, event in events:
            self._held.setdefault(request_id, []).append(event)
            opening = self._opening.pop(request_id, 0)
            may_wait &= isinstance(event, Delta) and not opening
            if isinstance(event, Started):
                self._opening[request_id] = _OPENING_DELTAS
            elif isinstance(event, Delta) and opening > 1:
                self._opening[request_id] = opening - 1
        if not self._held and now - self._sent_at > _HEARTBEAT_SECONDS:
            self._sent_at = now
            self.send(Events({}))
        elif not may_wait:
            self.send_held()

    def send_held(self) -> None:
        if self._held:
            held, self._held = self._held, {}
            self._sent_at = time.monotonic()
            self.send(Events(held))

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Log(record.levelno, record.getMessage().encode(errors="replace").decode()))

    def send(self, message: Message) -> None:
        with self._writing:
            self._pipe.write(ipc.encode(message))
            self._pipe.flush()


# llguidance recurses along a grammar's rules, and a stack overflow would end the process. Untouched pages are free.
_PREPARER_STACK_BYTES = 2**28
_PREPARED_REQUESTS, _FETCHING_REQUESTS = 2, 8
# A step gives up the interpreter's lock many times, and waits this long for it while a template is rendered.
_SWITCH_SECONDS = 0.0002


class Worker:
    def __init__(self, pipe: IO[bytes]) -> None:
        self._outbox = OutputBuffer(pipe)
        logging.getLogger("corral").addHandler(self._outbox)
        self._chores: SimpleQueue[Callable[[], None]] = SimpleQueue()
        """All that other threads want done between two steps."""
        self._granted_bytes: SimpleQueue[int] = SimpleQueue()
        self._preparing: set[int] = set()
        self._preparers = _by_tenant(_PREPARED_REQUESTS)
        self._fetchers = _by_tenant(_FETCHING_REQUESTS)
        """Prepare the requests that wait for another server, so that those hold up no others."""
        self._is_draining = False
        self._backend: Backend[Any]

    def listen(self, inbox: Iterator[Message]) -> None:
        threading.stack_size(_PREPARER_STACK_BYTES)
        try:
            for message in inbox:
                match message:
                    case LoadModel():
                        self._chores.put(partial(self._load, message))
                    case GrantMemory(free_bytes):
                        self._granted_bytes.put(free_bytes)
                    case UseThreads(threads):
                        self._chores.put(partial(self._backend.set_threads, threads))
                    case Submit(request_id):
                        self._preparing.add(request_id)
                        self._preparers[message.tenant].submit(self._prepare, message)
                    case Cancel(request_id):
                        self._preparing.discard(request_id)
                        self._chores.put(partial(self._cancel, request_id))
                    case GetStats():
                        self._chores.put(lambda: self._outbox.send(self._backend.stats()))
                    case Unload():
                        self._chores.put(self._unload)
                        return
        except Exception:
            traceback.print_exc()
            os._exit(1)
        _exit_as_orphan()

    def run(self) -> None:
        self._chores.get()()
        loop = self._backend.loop
        while True:
            while not (loop.busy and self._chores.empty()):
                if self._chores.empty():
                    self._outbox.send_held()
                    if self._is_draining and not self._preparing:
                        self._unload()
                self._chores.get()()
            self._outbox.put(loop.step(), decode_only=loop.decode_only)

    def _load(self, message: LoadModel) -> None:
        loading = message.loading
        threads = loading.settings.threads or machine.usable_cores()
        try:
            loader = loader_for(loading, message.ceiling_bytes)
            self._outbox.send(MemoryEstimate(loader.least_bytes, loader.wanted))
            self._backend = loader.load(threads, self._granted_bytes.get(), self._report)
        except CorralError as error:
            self._outbox.send(LoadFailed(Failed.of(error)))
            os._exit(1)
        # A service manager sends this to the parent and its workers alike. The parent says when time is up.
        signal.signal(signal.SIGTERM, lambda *_: self._chores.put(self._drain))
        gc.freeze()  # Or a full collection would walk every module between two tokens.
        self._outbox.send(Loaded(self._backend.facts))

    def _report(self, fraction: float) -> None:
        self._outbox.send(LoadProgress(fraction))

    def _drain(self) -> None:
        self._is_draining = True

    def _unload(self) -> None:
        self._backend.loop.close()
        os._exit(0)

    def _cancel(self, request_id: int) -> None:
        done = self._backend.loop.cancel(request_id) or Done(cancelled=True)
        # If the request has just ended by itself, its own last event goes first, and the parent ignores this one.
        self._outbox.send_held()
        self._outbox.put([(request_id, done)])

    def _prepare(self, message: Submit, *, may_wait: bool = False) -> None:
        if message.request_id not in self._preparing:
            return
        try:
            request = ipc.unpack_request(message.request)
            if not may_wait and image_sources.any_remote(request):
                self._fetchers[message.tenant].submit(self._prepare, message, may_wait=True)
                return
            job = self._backend.prepare(request)
        except CorralError as error:
            job = [Failed.of(error)]
        except RecursionError:
            job = [Failed.of(InvalidRequestError("The request is nested too deeply."))]
        except Exception as error:  # A bug, but one that only this request need suffer.
            job = [Failed.of(WorkerError(f"The request could not be prepared: {error!r}"))]
        self._chores.put(partial(self._start, message.request_id, job))

    def _start(self, request_id: int, job: Any) -> None:
        if request_id not in self._preparing:
            return
        self._preparing.discard(request_id)
        if isinstance(job, list):
            self._outbox.put((request_id, event) for event in job)
        else:
            self._outbox.put((request_id, event) for event in self._backend.initial_events(job))
            self._backend.loop.start(request_id, job)


def _by_tenant(threads: int) -> defaultdict[str, ThreadPoolExecutor]:
    """Each has threads of its own, started as it needs them, so that its costly requests hold up no other's."""
    return defaultdict(lambda: ThreadPoolExecutor(threads))


def _exit_with(parent: int) -> None:
    """The pipe stays open past the parent's death if the parent forked."""
    while os.getppid() == parent:
        time.sleep(1)
    _exit_as_orphan()


def _exit_as_orphan() -> NoReturn:
    """The main thread may be deep in native code. An external backend's program goes too."""
    machine.end_group(os.getpid())
    os._exit(0)


def main() -> None:
    # Standard output becomes the log, so that nothing a library prints can land among the messages.
    child = Worker(os.fdopen(os.dup(sys.stdout.fileno()), "wb"))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.Thread(target=child.listen, args=[ipc.read(sys.stdin.buffer)], daemon=True).start()
    threading.Thread(target=_exit_with, args=[os.getppid()], daemon=True).start()
    try:
        child.run()
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    main()
