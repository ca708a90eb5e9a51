"""Streamed replies, and the queue in which a request's events wait for an asyncio reader."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from typing import Self

from corral.client.results import Reply
from corral.core.errors import InvalidRequestError
from corral.core.events import Delta, Done, Event, Failed

Closed = Future[None]
"""A future that is cancelled when a stream is closed. Any thread may do that, even while another waits to read."""


class _BaseStream:
    """The part that both streams share: the events that have been read, and the way to cancel."""

    def __init__(self) -> None:
        self._events_read: list[Event] = []
        self._closed: Closed = Future()

    @property
    def reply(self) -> Reply:
        """The whole `Reply`, with its usage. Before the stream has been read to its end, this is an error."""
        if not (self._events_read and isinstance(self._events_read[-1], Done)):
            raise InvalidRequestError("The stream has not been read to its end, so there is no whole reply.")
        return Reply.collect(self._events_read)

    def close(self) -> None:
        """Cancel the request and end the stream. Any thread may call this, even while another waits to read."""
        self._closed.cancel()


class Stream(_BaseStream):
    """An iterator over the `Delta`s of a reply as it is generated, which `stream_chat` and `stream_complete` return.

    The request starts at the first read. Leaving a `for` loop or a `with` block early cancels it, as does `close`.
    After the last delta, `reply` is the whole `Reply`.
    """

    def __init__(self, start: Callable[[Closed], Iterator[Event]]) -> None:
        super().__init__()
        self._events = start(self._closed)

    def __iter__(self) -> Iterator[Delta]:
        # This is a separate generator so that `break` drops it, and so cancels, even while the stream is referred to.
        with self:
            while (delta := next(self, None)) is not None:
                yield delta

    def __next__(self) -> Delta:
        while not self._closed.cancelled():
            self._events_read.append(event := next(self._events))
            if isinstance(event, Delta):
                return event
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_BaseStream):
    """An asynchronous iterator over the `Delta`s of a reply, which `AsyncEngine`'s streaming methods return.

    The request starts at the first read. Leaving an `async for` loop or an `async with` block early cancels it, as does
    `close`. After the last delta, `reply` is the whole `Reply`.
    """

    def __init__(self, start: Callable[[Closed], AsyncIterator[Event]]) -> None:
        super().__init__()
        self._events = start(self._closed)

    async def __aiter__(self) -> AsyncIterator[Delta]:
        async with self:
            while (delta := await anext(self, None)) is not None:
                yield delta

    async def __anext__(self) -> Delta:
        while not self._closed.cancelled():
            self._events_read.append(event := await anext(self._events))
            if isinstance(event, Delta):
                return event
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Cancel the request and end the stream, as `close` does."""
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


class EventQueue:
    """Holds a request's events between their arrival and their reader. It is used on one event loop only.

    If the reader falls more than `max_unread` events behind, `cancel` is called, and the reader gets an error in place
    of the rest.
    """

    def __init__(self, max_unread: float, cancel: Callable[[], None]) -> None:
        self._batches: asyncio.Queue[list[Event]] = asyncio.Queue()
        self._max_unread, self._cancel = max_unread, cancel
        self._unread = 0

    def put(self, events: list[Event]) -> None:
        if self._unread > self._max_unread:
            self._cancel()
            while not self._batches.empty():
                self._batches.get_nowait()
            message = (
                f"The reply was stopped, since more than {self._max_unread:,} of its pieces lay unread. "
                "Read it as it comes, or raise --max-unread."
            )
            self._unread, events = 0, [Failed.of(InvalidRequestError(message))]
        self._unread += len(events)
        self._batches.put_nowait(events)

    async def get(self) -> list[Event]:
        events = await self._batches.get()
        self._unread -= len(events)
        return events
