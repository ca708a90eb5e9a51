"""A worker's events on their way to the parent."""

from collections.abc import Iterable
from typing import IO

from corral.core.events import Event
from corral.runtime import messages
from corral.runtime.messages import Events, Message


class Outbox:
    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._held: dict[int, list[Event]] = {}

    def put(self, events: Iterable[tuple[int, Event]]) -> None:
        for request_id, event in events:
            self._held.setdefault(request_id, []).append(event)
        self.flush()

    def flush(self) -> None:
        if self._held:
            held, self._held = self._held, {}
            self.send(Events(held))

    def send(self, message: Message) -> None:
        self._pipe.write(messages.encode(message))
        self._pipe.flush()
