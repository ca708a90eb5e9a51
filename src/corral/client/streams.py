"""A reply as it is made. The request starts with the first read, and leaving early cancels it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from typing import Self

from corral.client.results import Reply
from corral.core.errors import InvalidRequestError
from corral.core.events import Delta, Done, Event, Failed

Closed = Future[None]
"""Cancelled when the stream is closed, which any thread may do, even while another waits to read."""


class _Collecting:
    def __init__(self) -> None:
        self._seen: list[Event] = []
        self._closed: Closed = Future()

    @property
    def reply(self) -> Reply:
        """The whole reply, with its usage, once the stream has been read to its end."""
        if not (self._seen and isinstance(self._seen[-1], Done)):
            raise InvalidRequestError("The stream has not been read to its end, so there is no whole reply.")
        return Reply.collect(self._seen)

    def close(self) -> None:
        self._closed.cancel()


class Stream(_Collecting):
    def __init__(self, start: Callable[[Closed], Iterator[Event]]) -> None:
        super().__init__()
        self._events = start(self._closed)

    def __iter__(self) -> Iterator[Delta]:
        # A generator of its own: `break` drops it, and so cancels, even while the stream is still referred to.
        with self:
            while (delta := next(self, None)) is not None:
                yield delta

    def __next__(self) -> Delta:
        while not self._closed.cancelled():
            self._seen.append(event := next(self._events))
            if isinstance(event, Delta):
                return event
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Collecting):
    def __init__(self, start: Callable[[Closed], AsyncIterator[Event]]) -> None:
        super().__init__()
        self._events = start(self._closed)

    async def __aiter__(self) -> AsyncIterator[Delta]:
        async with self:
            while (delta := await anext(self, None)) is not None:
                yield delta

    async def __anext__(self) -> Delta:
        while not self._closed.cancelled():
            self._seen.append(event := await anext(self._events))
            if isinstance(event, Delta):
                return event
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


# MERGED: A request's events between their arrival and their reader, on one event loop.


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
