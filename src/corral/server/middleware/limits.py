"""Reads each request's body within the limits, before any route parses it."""

from collections import Counter, deque

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from corral.config.server import RequestLimits
from corral.server.access.outline import JsonScanner
from corral.server.errors import OverLimitError

# Of an array or object in any encoding.
_JSON_STARTS = b"[{\xef\xfe\xff\0"


class BodyLimiter:
    """One body. It counts against its tenant in `held` until `release`."""

    def __init__(self, receive: Receive, limits: RequestLimits, held: Counter[str], tenant: str) -> None:
        self._receive, self._limits, self._held, self._tenant = receive, limits, held, tenant
        self._messages: deque[Message] = deque()
        self._bytes = 0
        self._outline: JsonScanner | None = None

    async def read(self, announced_bytes: int) -> None:
        self._check_size(announced_bytes)
        while not self._messages or self._messages[-1].get("more_body"):
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            self._messages.append(message)
            if chunk := message.get("body"):
                self._take(chunk)

    async def replay(self) -> Message:
        return self._messages.popleft() if self._messages else await self._receive()

    def release(self) -> None:
        self._held[self._tenant] -= self._bytes

    def _take(self, chunk: bytes) -> None:
        # Not for an uploaded form or file. The content type is no guide, since any is read as JSON.
        if not self._bytes and chunk.lstrip()[:1] in _JSON_STARTS:
            self._outline = JsonScanner()
        self._bytes += len(chunk)
        self._held[self._tenant] += len(chunk)
        self._check_size(self._bytes)
        held, most = self._held[self._tenant], self._limits.max_queue_bytes
        if held > max(most, self._bytes):
            raise OverLimitError(
                429, f"Your requests in the queue have {held:,} bytes", "max_queue_bytes", most
            )
        if self._outline:
            self._outline.add(chunk)
            self._check_outline(self._outline)

    def _check_size(self, size: int) -> None:
        if size > (most := self._limits.max_body):
            raise OverLimitError(413, f"The body has {size:,} bytes or more", "max_body", most)

    def _check_outline(self, outline: JsonScanner) -> None:
        if outline.nesting > (most := self._limits.max_nesting):
            raise OverLimitError(400, "The body is nested too deeply", "max_nesting", most)
        if outline.values > (most := self._limits.max_values):
            raise OverLimitError(413, "The body has too many JSON values", "max_values", most)
