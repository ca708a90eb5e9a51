"""A request's events between their arrival and their reader, on one event loop."""

import asyncio
from collections.abc import Callable

from corral.core.errors import InvalidRequestError
from corral.core.events import Event, Failed


class EventQueue:
    def __init__(self, most_unread: float, give_up: Callable[[], None]) -> None:
        """A reader that falls further behind gets an error in place of the rest, and `give_up` is called."""
        self._bunches: asyncio.Queue[list[Event]] = asyncio.Queue()
        self._most_unread, self._give_up = most_unread, give_up
        self._unread = 0

    def put(self, events: list[Event]) -> None:
        if self._unread > self._most_unread:
            self._give_up()
            while not self._bunches.empty():
                self._bunches.get_nowait()
            message = (
                f"The reply was stopped, since more than {self._most_unread:,} of its pieces lay unread. "
                "Read it as it comes, or raise --max-unread."
            )
            self._unread, events = 0, [Failed.of(InvalidRequestError(message))]
        self._unread += len(events)
        self._bunches.put_nowait(events)

    async def get(self) -> list[Event]:
        events = await self._bunches.get()
        self._unread -= len(events)
        return events
