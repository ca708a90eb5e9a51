"""A worker's events and log lines on their way to the parent."""

import logging
import threading
import time
from collections.abc import Iterable
from typing import IO

from corral.core.events import Delta, Event, Started
from corral.runtime import ipc
from corral.runtime.ipc import Events, Log, Message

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

    def put(self, events: Iterable[tuple[int, Event]], *, brisk: bool = False) -> None:
        """`brisk`: the next step will be about as short as the last, so these may wait for it."""
        now = time.monotonic()
        next_chance = now + (now - self._put_at)
        may_wait = brisk and next_chance - self._sent_at < _BUNCH_SECONDS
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

    def forget(self, request_id: int) -> None:
        self._opening.pop(request_id, None)

    def emit(self, record: logging.LogRecord) -> None:
        self.send(Log(record.levelno, record.getMessage().encode(errors="replace").decode()))

    def send(self, message: Message) -> None:
        with self._writing:
            self._pipe.write(ipc.encode(message))
            self._pipe.flush()
