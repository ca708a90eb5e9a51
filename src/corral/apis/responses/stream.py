"""Writes a response of the Responses API, whole or as the events that build it. Errors are in OpenAI's format."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from corral.apis.common import encoding
from corral.apis.common.blocks import Block, BlockWriter
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.common.reasoning import encode_reasoning
from corral.apis.responses.protocol import ResponsesRequest
from corral.apis.responses.store import item_id
from corral.apis.responses.tools import CustomToolInput, ToolOrigin, ToolSet
from corral.core.events import Delta, Usage

# The request's fields that a response repeats.
_ECHOED_FIELDS = (
    "instructions", "previous_response_id", "store", "max_output_tokens", "tools", "tool_choice",
    "parallel_tool_calls", "metadata", "prompt_cache_key", "truncation",
)  # fmt: skip

_ItemEvent = tuple[str, Json]
"""An event within an output item: its type without the `response.` prefix, and its own fields."""


class ResponsesWriter(BlockWriter):
    """Writes a response, with one output item for each block.

    The finished response is passed to `store`, if given, before the client can learn that it is finished.
    """

    _output: "_OutputItem"
    """The item of the block that is open."""

    def __init__(
        self, model: str, body: ResponsesRequest, tools: ToolSet, store: Callable[[Json], bool] | None
    ) -> None:
        warnings = list(tools.warnings)
        if body.text.verbosity not in (None, "medium"):
            warnings.append("text.verbosity has no effect on this model.")
        super().__init__(warnings)
        self._body, self._origins, self._store = body, tools.origins, store
        self._sequence_numbers = count()
        self.reply = _new_response(model, body)

    def start_reply(self, prompt_tokens: int) -> Iterator[Json]:
        yield self._event("created", response=self.reply)
        yield self._event("in_progress", response=self.reply)

    def open_block(self, block: Block) -> Iterator[Json]:
        output = self._output = self._output_for(block)
        item = {"id": output.id, **output.to_json(done=False), "status": "in_progress"}
        yield self._event("output_item.added", output_index=block.index, item=item)
        yield from self._item_events(block, output.open())

    def _output_for(self, block: Block) -> "_OutputItem":
        response_id = self.reply["id"]
        if block.kind == "text":
            return _MessageItem(response_id, block)
        if block.kind == "reasoning":
            include_encoded = "reasoning.encrypted_content" in self._body.include
            return _ReasoningItem(response_id, block, include_encoded=include_encoded)
        origin = self._origins.get(block.name, ToolOrigin(block.name))
        item_type = _CustomCallItem if origin.custom else _FunctionCallItem
        return item_type(response_id, block, origin)

    def extend_block(self, block: Block, piece: str) -> Iterator[Json]:
        return self._item_events(block, self._output.extend(piece))

    def close_block(self, block: Block) -> Iterator[Json]:
        output = self._output
        yield from self._item_events(block, output.close())
        item = {
            "id": output.id,
            **output.to_json(done=True),
            "status": "incomplete" if block.incomplete else "completed",
        }
        self.reply["output"].append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def end_reply(self, last: Delta, usage: Usage) -> Iterator[Json]:
        if last.finish_reason == "length":
            self.reply |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self.reply |= {"status": "completed", "completed_at": int(time.time())}
        self.reply["usage"] = _usage(usage)
        if self._store:
            self.reply["store"] = self._store(self.reply)
        yield self._event(self.reply["status"], response=self.reply)

    def failure(self, error: HttpError) -> bytes:
        self.reply |= {
            "status": "failed",
            "error": {"code": error.code or "server_error", "message": str(error)},
        }
        return encoding.named_event(self._event("failed", response=self.reply))

    def heartbeat(self) -> bytes:
        # Codex times the gaps between events, and does not count an SSE comment as one.
        return encoding.named_event(self._event("in_progress", response=self.reply))

    def _item_events(self, block: Block, events: Iterable[_ItemEvent]) -> Iterator[Json]:
        for kind, fields in events:
            yield self._event(kind, item_id=self._output.id, output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}


class _OutputItem(ABC):
    """One item of a response's output. Each kind has its own events between `output_item.added` and `.done`."""

    id_prefix: str

    def __init__(self, response_id: str, block: Block) -> None:
        self.id = item_id(self.id_prefix, response_id, block.index)
        self._block = block

    @abstractmethod
    def to_json(self, *, done: bool) -> Json:
        """Return the item as it stands, without its id and status."""

    def open(self) -> Iterator[_ItemEvent]:
        yield from ()

    @abstractmethod
    def extend(self, piece: str) -> Iterator[_ItemEvent]: ...

    @abstractmethod
    def close(self) -> Iterator[_ItemEvent]: ...


class _SinglePartItem(_OutputItem):
    """An output item whose content is one part of text."""

    part_type: str
    part_fields: Json
    """The constant fields of the part."""
    event_fields: Json
    """The constant fields of the part's `delta` and `done` events."""

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._block.text, **self.part_fields}

    def open(self) -> Iterator[_ItemEvent]:
        yield "content_part.added", {"content_index": 0, "part": self._part()}

    def extend(self, piece: str) -> Iterator[_ItemEvent]:
        yield f"{self.part_type}.delta", {"content_index": 0, "delta": piece, **self.event_fields}

    def close(self) -> Iterator[_ItemEvent]:
        yield f"{self.part_type}.done", {"content_index": 0, "text": self._block.text, **self.event_fields}
        yield "content_part.done", {"content_index": 0, "part": self._part()}


class _MessageItem(_SinglePartItem):
    id_prefix, part_type = "msg", "output_text"
    part_fields, event_fields = {"annotations": [], "logprobs": []}, {"logprobs": []}

    def to_json(self, *, done: bool) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._part()] if done else []}


class _ReasoningItem(_SinglePartItem):
    id_prefix, part_type = "rs", "reasoning_text"
    part_fields, event_fields = {}, {}

    def __init__(self, response_id: str, block: Block, *, include_encoded: bool) -> None:
        super().__init__(response_id, block)
        self._include_encoded = include_encoded

    def to_json(self, *, done: bool) -> Json:
        item = {"type": "reasoning", "summary": [], "content": [self._part()] if done else []}
        if done and self._include_encoded:
            item["encrypted_content"] = encode_reasoning(self._block.text)
        return item


class _FunctionCallItem(_OutputItem):
    id_prefix = "fc"

    def __init__(self, response_id: str, block: Block, origin: ToolOrigin) -> None:
        super().__init__(response_id, block)
        self._names = {"call_id": block.call_id, "name": origin.name}
        if origin.namespace:
            self._names["namespace"] = origin.namespace

    def to_json(self, *, done: bool) -> Json:
        return {"type": "function_call", **self._names, "arguments": self._block.text}

    def extend(self, piece: str) -> Iterator[_ItemEvent]:
        yield "function_call_arguments.delta", {"delta": piece}

    def close(self) -> Iterator[_ItemEvent]:
        yield "function_call_arguments.done", {"name": self._names["name"], "arguments": self._block.text}


class _CustomCallItem(_FunctionCallItem):
    """A call of a custom tool. The model writes JSON arguments, and the client gets the free text in them."""

    id_prefix = "ctc"

    def __init__(self, response_id: str, block: Block, origin: ToolOrigin) -> None:
        super().__init__(response_id, block, origin)
        self._parser = CustomToolInput()

    def to_json(self, *, done: bool) -> Json:
        return {"type": "custom_tool_call", **self._names, "input": CustomToolInput().feed(self._block.text)}

    def extend(self, piece: str) -> Iterator[_ItemEvent]:
        if text := self._parser.feed(piece):
            yield "custom_tool_call_input.delta", {"delta": text}

    def close(self) -> Iterator[_ItemEvent]:
        yield "custom_tool_call_input.done", {"input": self.to_json(done=True)["input"]}


def _new_response(model: str, body: ResponsesRequest) -> Json:
    given = body.model_fields_set
    return {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
        **{name: getattr(body, name) for name in _ECHOED_FIELDS},
        # Where a request gives none, the model's own defaults apply, which only its worker knows.
        **{name: getattr(body, name) if name in given else None for name in ("temperature", "top_p")},
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "text": body.text.model_dump(by_alias=True, exclude_none=True),
    }


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }
