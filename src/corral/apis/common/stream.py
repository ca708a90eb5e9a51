"""The base of every API's response writer, and the reply fields that several APIs share."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.core.errors import CorralError
from corral.core.events import Done, Event, Logprob, join_warnings
from corral.core.requests import Request

_HEARTBEAT_SECONDS = 15
_JOINED_FRAMES = 256

log = logging.getLogger(__name__)


class ResponseWriter(ABC):
    """Writes the events of one generation in an API's format, whole or as a stream."""

    media_type = encoding.EVENTS

    def prepare(self, request: Request, *, stream: bool) -> "PreparedRequest":
        """Pair a request with this writer."""
        return PreparedRequest(request, self.whole, self if stream else None)

    @abstractmethod
    def whole(self, events: Sequence[Event]) -> Any:
        """Build the whole reply from all of a generation's events."""

    @abstractmethod
    def frame(self, event: Event) -> bytes:
        """Encode what the stream sends for one event, which may be nothing."""

    @abstractmethod
    def failure(self, error: HttpError) -> bytes:
        """Encode an error as the end of the stream."""

    def heartbeat(self) -> bytes:
        """Encode a keep-alive. Clients and proxies give up on a silent stream, and a prefill can take minutes."""
        return b":\n\n"

    async def frames(self, started: Event, events: AsyncIterator[Event]) -> AsyncIterator[bytes]:
        """Yield the encoded stream, with heartbeats until the first token. An error ends it with `failure`.

        The frames of events that arrive together are joined, so that they take one write.
        """
        # None ends the stream. The queue is bounded, so that a client that does not read stops the encoding too.
        ready: asyncio.Queue[bytes | None] = asyncio.Queue(_JOINED_FRAMES)

        async def encode() -> Exception | None:
            failure = None
            try:
                async for event in events:
                    await ready.put(self.frame(event))
            except Exception as error:
                failure = error
            await ready.put(None)
            return failure

        opening = self.frame(started)
        # Only the wait for the first token is timed, so that the later ones pay nothing for it.
        encoder, first = asyncio.create_task(encode()), asyncio.create_task(ready.get())
        try:
            yield opening
            while not (await asyncio.wait([first], timeout=_HEARTBEAT_SECONDS))[0]:
                if ready.empty():  # Some APIs number their events, so none may overtake another.
                    yield self.heartbeat()
            frame = first.result()
            while frame is not None:
                frames = [frame, *(ready.get_nowait() for _ in range(ready.qsize()))]
                yield b"".join(filter(None, frames))
                frame = None if frames[-1] is None else await ready.get()
            if failure := await encoder:
                raise failure
        except CorralError as error:
            yield self.failure(HttpError.of(error))
        finally:
            first.cancel()
            encoder.cancel()


@dataclass(frozen=True)
class PreparedRequest:
    """An API's request after conversion: Corral's request, and the way to write its reply."""

    request: Request
    whole: Callable[[Sequence[Event]], Any]
    """Builds the whole reply from the events: an object, or for some of llama-server's routes a list."""
    writer: ResponseWriter | None = None
    """The writer of the stream, if the client asked for one."""


def format_logprobs(entries: Iterable[Logprob], *, with_ids: bool = False) -> list[Json]:
    """Format logprobs as OpenAI's chat does. The other APIs adopted that format."""

    def token(entry: Logprob) -> Json:
        fields = {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.piece)}
        return {"id": entry.token, **fields} if with_ids else fields

    return [token(entry) | {"top_logprobs": [*map(token, entry.top)]} for entry in entries]


def warned(*warnings: str | None) -> Json:
    """Join the distinct warnings into a reply's `warning` field. With none, return no field."""
    return {"warning": joined} if (joined := join_warnings(*warnings)) else {}


def built_in_tool_warnings(tool_types: Collection[str]) -> list[str]:
    """Warn that built-in tools were left out. Only a vendor's service can run them, and agents send them unasked."""
    if not tool_types:
        return []
    kinds = ", ".join(sorted({repr(kind[:64]) for kind in tool_types})[:8])
    warning = (
        f"Corral has no built-in tools, so the model was not offered {kinds}. Turn that off in the client."
    )
    log_once(warning)  # Agents do not show a reply's `warning`.
    return [warning]


@lru_cache(maxsize=64)
def log_once(warning: str) -> None:
    """Log a warning that a client would not show, unless it was logged recently."""
    log.warning("%s", warning)


def timings(done: Done) -> Json:
    """Return llama-server's `timings` object, which it also adds to OpenAI's replies."""
    usage = done.usage
    drafts = {"draft_n": usage.drafted_tokens, "draft_n_accepted": usage.accepted_tokens}
    computed, predicted = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        **_rates("prompt", computed, done.timings.prompt_seconds),
        "predicted_n": predicted,
        # The first token comes from the prefill's last step, and takes no decode time.
        **_rates("predicted", max(predicted - 1, 0), done.timings.reply_seconds),
        **(drafts if usage.drafted_tokens else {}),
    }


def _rates(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }
