"""The helper threads of a parent and of a worker. An error in one job never ends a thread that other jobs need."""

import _thread
import logging
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, Self, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
Task = Callable[[], None]

_RETRY_SECONDS = 1.0
_stack_size_lock = threading.Lock()


class Call(Generic[T]):
    """A function that one thread runs and another waits for.

    Unlike a `Future` it has no lock, so a waiter that Ctrl-C interrupts cannot hold up the thread that runs it.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._outcome: SimpleQueue[tuple[T] | BaseException] = SimpleQueue()

    def run(self) -> None:
        try:
            self._outcome.put((self._function(),))
        except BaseException as error:
            self._outcome.put(error)

    def start(self) -> Self:
        """Run the function on a new thread. Unlike `Thread.start`, this cannot be interrupted halfway."""
        _thread.start_new_thread(self.run, ())
        return self

    def start_or_run(self) -> Self:
        """Like `start`, but run the function on this thread if Python is exiting or has no thread to spare."""
        try:
            self.start()
        except RuntimeError:
            self.run()
        return self

    def result(self, timeout: float | None = None) -> T:
        """Return what the function returned, or raise what it raised. After `timeout` seconds, raise `Empty`."""
        if isinstance(outcome := self._outcome.get(timeout=timeout), BaseException):
            raise outcome
        return outcome[0]


class LargeStackPool:
    """A few threads with very large stacks, which take address space even while they are untouched."""

    def __init__(self, threads: int, stack_bytes: int) -> None:
        self._executor, self._stack_bytes = ThreadPoolExecutor(threads), stack_bytes

    def call(self, function: Callable[[], T]) -> T:
        with (
            _stack_size_lock
        ):  # The size is the whole process's, and holds for any thread that `submit` starts.
            usual_bytes = threading.stack_size(self._stack_bytes)
            try:
                future = self._executor.submit(function)
            finally:
                threading.stack_size(usual_bytes)
        return future.result()


class TimerThread:
    """A thread for timers, and for the tasks of callers that may not take a lock."""

    def __init__(self, tick: Task) -> None:
        self._tick = tick
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._next_tick = math.inf
        self._is_stopped = False
        self._running = threading.Lock()
        """The thread holds this for life. It starts at the first need, and a second one would end at once."""

    def post(self, task: Task) -> None:
        """Run a task on the thread. This is safe even from the garbage collector."""
        self._tasks.put(task)

    def call(self, function: Callable[[], T]) -> T:
        """Call a function so that Ctrl-C cannot stop it halfway. Only the main thread gets that signal."""
        if self._is_stopped or threading.current_thread() is not threading.main_thread():
            return function()
        self._start()
        call = Call(function)
        self.post(call.run)
        if self._is_stopped:  # Another thread has just stopped this one, perhaps before it took the task.
            self._run_leftovers()
        return call.result()

    def tick_by(self, moment: float) -> None:
        """Ask for a tick no later than `moment`. Call this from one thread at a time.

        Only the earliest moment is kept, so each tick must ask for the next.
        """
        if moment < self._next_tick:
            self._next_tick = moment
            self.post(lambda: None)
            self._start()

    def stop(self) -> None:
        self._is_stopped = True
        self._tasks.put(None)

    def _start(self) -> None:
        if not self._running.locked():
            threading.Thread(target=self._run, name="corral-timer", daemon=True).start()

    def _run(self) -> None:
        if not self._running.acquire(blocking=False):
            return
        while not self._is_stopped:
            try:
                self._run_next()
            except Exception:
                log.exception("A task of the supervisor failed.")
                self._next_tick = min(self._next_tick, time.monotonic() + _RETRY_SECONDS)
        self._run_leftovers()

    def _run_next(self) -> None:
        if (seconds := self._next_tick - time.monotonic()) <= 0:
            self._next_tick = math.inf
            self._tick()
            return
        with suppress(Empty):
            if task := self._tasks.get(timeout=min(seconds, threading.TIMEOUT_MAX)):
                task()

    def _run_leftovers(self) -> None:
        with suppress(Empty):
            while True:
                if task := self._tasks.get_nowait():
                    task()


class TenantPool:
    """A thread pool in which one tenant can occupy only a few threads, so that its costly jobs hold up no other's."""

    def __init__(self, threads: int, threads_per_tenant: int) -> None:
        self._executor = ThreadPoolExecutor(threads)
        self._threads_per_tenant = threads_per_tenant
        self._started: Counter[str] = Counter()
        self._waiting: dict[str, deque[Task]] = {}
        self._lock = threading.Lock()

    def submit(self, tenant: str, job: Task) -> None:
        with self._lock:
            if self._started[tenant] < self._threads_per_tenant:
                self._started[tenant] += 1
                self._start(tenant, job)
            else:
                self._waiting.setdefault(tenant, deque()).append(job)

    def _start(self, tenant: str, job: Task) -> None:
        with _stack_size_lock:  # Or a new thread could get the stack of a `LargeStackPool`.
            self._executor.submit(self._run, tenant, job)

    def _run(self, tenant: str, job: Task) -> None:
        try:
            job()
        finally:
            with self._lock:
                if waiting := self._waiting.get(tenant):
                    self._start(tenant, waiting.popleft())
                else:
                    self._started[tenant] -= 1
