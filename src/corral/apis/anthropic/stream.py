"""Writes a message of the Messages API, whole or as the events that build it, and Anthropic's errors."""

import secrets
from collections.abc import Iterator, Sequence

from pydantic_core import from_json

from corral.apis.anthropic.protocol import MessagesRequest
from corral.apis.common import encoding
from corral.apis.common.blocks import Block, BlockWriter
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.common.reasoning import encode_reasoning
from corral.apis.common.stream import warned
from corral.core.events import Delta, Usage

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}

# For each kind of block: the type of its deltas, and their field that holds the new text.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    """Writes a message, with one content block for each block."""

    def __init__(self, model: str, body: MessagesRequest, warnings: Sequence[str]) -> None:
        super().__init__(warnings)
        self._hides_reasoning = body.thinking is not None and body.thinking.display == "omitted"
        self.reply = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def start_reply(self, prompt_tokens: int) -> Iterator[Json]:
        # The number of cached tokens is known only later. The usage in `message_delta` replaces this one.
        usage = _usage(Usage(prompt_tokens))
        yield {"type": "message_start", "message": self.reply | {"usage": usage}}

    def open_block(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": self._content_block(block),
        }

    def extend_block(self, block: Block, piece: str) -> Iterator[Json]:
        kind, field = _DELTAS[block.kind]
        # Hidden reasoning still sends its deltas, empty, so that the stream does not look dead.
        hidden = block.kind == "reasoning" and self._hides_reasoning
        yield _delta_event(block, {"type": kind, field: "" if hidden else piece})

    def close_block(self, block: Block) -> Iterator[Json]:
        content = self._content_block(block)
        if block.kind == "reasoning":
            content["signature"] = encode_reasoning(block.text if self._hides_reasoning else "")
            yield _delta_event(block, {"type": "signature_delta", "signature": content["signature"]})
        self.reply["content"].append(content)
        yield {"type": "content_block_stop", "index": block.index}

    def _content_block(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            return {
                "type": "thinking",
                "thinking": "" if self._hides_reasoning else block.text,
                "signature": "",
            }
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _tool_input(block.text)}

    def end_reply(self, last: Delta, usage: Usage) -> Iterator[Json]:
        ending = {"stop_reason": _stop_reason(last), "stop_sequence": last.stop}
        self.reply |= ending | {"usage": _usage(usage)}
        yield {
            "type": "message_delta",
            "delta": ending,
            "usage": _usage(usage),
            **warned(self.reply.get("warning")),
        }
        yield {"type": "message_stop"}

    def failure(self, error: HttpError) -> bytes:
        return encoding.named_event(error_body(error))

    def heartbeat(self) -> bytes:
        return encoding.named_event({"type": "ping"})


def error_body(error: HttpError) -> Json:
    """Format an error as Anthropic does."""
    kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    if overflow := error.overflow:
        # Claude Code compacts its history when it reads these words, by as much as these numbers say.
        message = f"prompt is too long: {overflow.tokens} tokens > {overflow.context - 1} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def _stop_reason(last: Delta) -> str:
    if last.finish_reason == "length":
        return "model_context_window_exceeded" if last.filled else "max_tokens"
    if last.stop is not None:
        return "stop_sequence"
    return "tool_use" if last.finish_reason == "tool_calls" else "end_turn"


def _delta_event(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _tool_input(arguments: str) -> object:
    """Parse a tool call's arguments.

    A call that was cut short keeps its complete values, as when Anthropic's client reads it from a stream.
    """
    try:
        return from_json(arguments, allow_partial=True)
    except ValueError:
        return {}


def _usage(usage: Usage) -> Json:
    """Format the usage. Anthropic's `input_tokens` leaves out the cached tokens."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
