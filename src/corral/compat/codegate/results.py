"""OpenAI's replies in the narrower shapes of llama-cpp-python."""

import asyncio
import logging
from collections.abc import Iterator
from concurrent.futures import Executor
from itertools import chain, islice
from typing import Self

from corral.apis.common.encoding import Json
from corral.apis.openai.stream import OpenAIWriter
from corral.client.streams import Closed
from corral.core.events import Delta, Event

log = logging.getLogger(__name__)

_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")
_KEYS = ("id", "object", "created", "model", "choices")


def whole(reply: Json) -> Json:
    return _narrowed(reply) | {"usage": {name: reply["usage"][name] for name in _COUNTS}}


class Chunks:
    """A stream's chunks. `for` blocks from one to the next, and `async for` does not. Dropping it cancels."""

    def __init__(
        self, writer: OpenAIWriter, events: Iterator[Event], closed: Closed, threads: Executor
    ) -> None:
        """Blocks until the first chunk, so that a reader on the event loop never waits for a prompt."""
        self._closed, self._threads = closed, threads
        chunks = _chunks(writer, events)
        self._chunks = chain([*islice(chunks, 1)], chunks)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Json:
        if self._closed.cancelled():
            raise StopIteration
        return next(self._chunks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Json:
        try:
            chunk = await asyncio.wrap_future(self._threads.submit(lambda: next(self, None)))
        except asyncio.CancelledError:
            self.close()
            raise
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    def close(self) -> None:
        self._closed.cancel()

    __del__ = close


def _chunks(writer: OpenAIWriter, events: Iterator[Event]) -> Iterator[Json]:
    for event in events:
        if isinstance(event, Delta):
            for chunk in map(_narrowed, writer.chunks(event)):
                yield from (chunk | {"choices": [choice]} for choice in _apart(*chunk["choices"]))


def _apart(choice: Json) -> list[Json]:
    """The role and the finish reason each come in a chunk without text."""
    match choice:
        case {"delta": {"role": role}}:
            return [choice | {"delta": {"role": role}}]
        case {"text": text, "finish_reason": str()} if text or choice["logprobs"]:
            return [choice | {"finish_reason": None}, choice | {"text": "", "logprobs": None}]
    return [choice]


def _narrowed(reply: Json) -> Json:
    if "warning" in reply:
        log.warning("%s", reply["warning"])
    return {key: reply[key] for key in _KEYS}
