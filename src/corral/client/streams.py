"""A reply as it is made. The request starts with the first read, and leaving early cancels it."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from typing import Self

from corral.client.results import Reply
from corral.core.errors import InvalidRequestError
from corral.core.events import Delta, Done, Event


class _Collecting:
    def __init__(self) -> None:
        self._seen: list[Event] = []

    @property
    def reply(self) -> Reply:
        """The whole reply, with its usage, once the stream has been read to its end."""
        if not (self._seen and isinstance(self._seen[-1], Done)):
            raise InvalidRequestError("The stream has not been read to its end, so there is no whole reply.")
        return Reply.collect(self._seen)


class Stream(_Collecting):
    def __init__(self, events: Generator[Event]) -> None:
        super().__init__()
        self._events = events

    def __iter__(self) -> Iterator[Delta]:
        # A generator of its own: `break` drops it, and so cancels, even while the stream is still referred to.
        try:
            while (delta := next(self, None)) is not None:
                yield delta
        finally:
            self.close()

    def __next__(self) -> Delta:
        for event in self._events:
            self._seen.append(event)
            if isinstance(event, Delta):
                return event
        raise StopIteration

    def close(self) -> None:
        self._events.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Collecting):
    def __init__(self, events: AsyncGenerator[Event]) -> None:
        super().__init__()
        self._events = events

    async def __aiter__(self) -> AsyncIterator[Delta]:
        try:
            while (delta := await anext(self, None)) is not None:
                yield delta
        finally:
            await self.aclose()

    async def __anext__(self) -> Delta:
        async for event in self._events:
            self._seen.append(event)
            if isinstance(event, Delta):
                return event
        raise StopAsyncIteration

    async def aclose(self) -> None:
        await self._events.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
