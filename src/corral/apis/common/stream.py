"""What a dialect makes of a body: the internal request, and the way to write its reply."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from corral.apis.common import encoding
from corral.apis.common.errors import HttpError
from corral.core.errors import CorralError
from corral.core.events import Event
from corral.core.requests import Request

_HEARTBEAT_SECONDS = 15


class ResponseWriter(ABC):
    """Writes the events of one generation, whole or as a stream."""

    media_type = encoding.EVENTS

    def call(self, request: Request, *, stream: bool) -> "PreparedRequest":
        return PreparedRequest(request, self.whole, self if stream else None)

    @abstractmethod
    def whole(self, events: Sequence[Event]) -> Any: ...

    @abstractmethod
    def frame(self, event: Event) -> bytes: ...

    @abstractmethod
    def failure(self, error: HttpError) -> bytes:
        """Ends the stream."""

    def heartbeat(self) -> bytes:
        """Clients and proxies give up on a silent stream, and a long prompt can take minutes."""
        return b":\n\n"

    async def frames(self, started: Event, events: AsyncIterator[Event]) -> AsyncIterator[bytes]:
        # Only the wait for the first token is timed, so that the later ones pay nothing for it.
        first = asyncio.ensure_future(anext(events))
        try:
            yield self.frame(started)
            while not (await asyncio.wait([first], timeout=_HEARTBEAT_SECONDS))[0]:
                yield self.heartbeat()
            yield self.frame(first.result())
            async for event in events:
                yield self.frame(event)
        except CorralError as error:
            yield self.failure(HttpError.of(error))
        finally:
            first.cancel()


@dataclass(frozen=True)
class PreparedRequest:
    request: Request
    whole: Callable[[Sequence[Event]], Any]
    """Gives an object, or for some of llama-server's routes a list."""
    streamer: ResponseWriter | None = None
    """Set if the body asks for a stream."""
