"""A thread for what no request sets off: timers, and chores from callers that may not take a lock."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue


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
