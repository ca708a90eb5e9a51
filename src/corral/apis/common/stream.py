"""What a dialect makes of a body: the internal request, and the way to write its reply."""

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
from corral.core.events import Done, Event, Logprob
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


# MERGED: Log-probabilities in the shape of OpenAI's chat, which the other dialects took over.


def scored(entries: Iterable[Logprob], *, with_ids: bool = False) -> list[Json]:
    def token(entry: Logprob) -> Json:
        told = {"token": entry.text, "logprob": entry.logprob, "bytes": list(entry.piece)}
        return {"id": entry.token, **told} if with_ids else told

    return [token(entry) | {"top_logprobs": [*map(token, entry.top)]} for entry in entries]


# MERGED: Says what a reply left out or cut, and logs what a client does not show.


log = logging.getLogger(__name__)


def warned(*warnings: str | None) -> Json:
    given = dict.fromkeys(filter(None, warnings))
    return {"warning": " ".join(given)} if given else {}


def left_out(tool_types: Collection[str]) -> list[str]:
    """For tools that only a vendor's own service can run or describe. Agents send them unasked."""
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
    log.warning("%s", warning)


# MERGED: llama-server's `timings`, which it also puts on OpenAI's replies.


def timings(done: Done) -> Json:
    usage = done.usage
    drafts = {"draft_n": usage.drafted_tokens, "draft_n_accepted": usage.accepted_tokens}
    computed, predicted = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        **_pace("prompt", computed, done.timings.prompt_seconds),
        "predicted_n": predicted,
        # The first token comes of the prompt's last step, and takes none of the reply's time.
        **_pace("predicted", max(predicted - 1, 0), done.timings.reply_seconds),
        **(drafts if usage.drafted_tokens else {}),
    }


def _pace(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }
