"""Writes KoboldCpp's replies, whole or streamed, and KoboldAI's errors."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.common.stream import ResponseWriter, format_logprobs, warned
from corral.apis.kobold.protocol import GenerateRequest
from corral.client.results import Choice, Reply
from corral.core.events import Delta, Event, Logprob

ERROR_PATHS = ("/api/v1", "/api/latest", "/api/extra", "/api/admin", "/sdapi")
"""The prefixes of the paths whose errors have this API's format."""

_ERROR_TYPES = {
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    429: "service_unavailable",
    501: "not_implemented",
    503: "service_unavailable",
}


class KoboldWriter(ResponseWriter):
    """Writes a generation. A whole reply has a result for each choice, and a stream has only one choice."""

    def __init__(self, body: GenerateRequest) -> None:
        self._warning = body.warning

    def whole(self, events: Sequence[Event]) -> Json:
        reply = Reply.collect(events)
        lengths = Counter(event.index for event in events if isinstance(event, Delta) for _ in event.tokens)
        results = [
            {
                "text": choice.text,
                "finish_reason": _finish_reason(choice),
                "logprobs": logprobs(choice.logprobs),
                "prompt_tokens": reply.usage.prompt_tokens,
                "completion_tokens": lengths[choice.index],
            }
            for choice in reply.choices
        ]
        return {"results": results} | warned(reply.warning, self._warning)

    def frame(self, event: Event) -> bytes:
        if not isinstance(event, Delta):
            return b""
        if not event.finish_reason:
            return _message_event(event.text)
        return _message_event(event.text, _finish_reason(event), **warned(event.warning, self._warning))

    def failure(self, error: HttpError) -> bytes:
        return _message_event("", "error", **error_body(error))

    def heartbeat(self) -> bytes:
        return _message_event("")


def error_body(error: HttpError) -> Json:
    """Format an error as KoboldAI does."""
    kind = _ERROR_TYPES.get(error.status, "server_error" if error.status >= 500 else "bad_input")
    return {"detail": {"msg": str(error), "type": kind}}


def logprobs(entries: Sequence[Logprob]) -> Json | None:
    """Format logprobs as KoboldCpp does, with OpenAI's chat and completion formats in one object."""
    if not entries:
        return None
    return {
        "content": format_logprobs(entries),
        "tokens": [entry.text for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [{one.text: one.logprob for one in reversed(entry.top)} for entry in entries],
        "text_offset": [0, *accumulate(entry.characters for entry in entries[:-1])],
    }


def _finish_reason(part: Choice | Delta) -> str:
    """Return KoboldCpp's finish reason, which is `length` for a stop string too."""
    return "stop" if part.finish_reason == "stop" and not part.stop else "length"


def _message_event(token: str, finish_reason: str | None = None, **more: object) -> bytes:
    """Encode a stream's event. KoboldAI Lite accepts only these two lines, and always appends `token`."""
    return b"event: message\n" + encoding.event({"token": token, "finish_reason": finish_reason, **more})
