"""A generation's events as a response, and as the events that build it."""

import json
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from corral.apis.common import encoding
from corral.apis.common.blocks import Block, BlockWriter
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.common.reasoning import seal
from corral.apis.responses.protocol import ResponsesRequest
from corral.apis.responses.store import item_id
from corral.apis.responses.tools import ToolOrigin, ToolSet
from corral.core.events import Delta, Usage

# MERGED: A custom tool's input, taken piece by piece out of the JSON in which the model writes it.


_OPENING = re.compile(r':\s*"')
# Stops before the closing quote, an unfinished escape, and the first half of a surrogate pair.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}\\u\w{4})*+')


class CustomToolInput:
    """Reads an object whose only value is a string."""

    def __init__(self) -> None:
        self._held = ""
        self._inside = False

    def feed(self, piece: str) -> str:
        self._held += piece
        if not self._inside:
            if not (opening := _OPENING.search(self._held)):
                return ""
            self._inside, self._held = True, self._held[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))


# MERGED: The kinds of output item. Each has its own events between those that add it and finish it.


Step = tuple[str, Json]
"""An event's type after `response.`, and its own fields."""


class OutputItem(ABC):
    id_prefix: str

    def __init__(self, response_id: str, block: Block) -> None:
        self.id = item_id(self.id_prefix, response_id, block.index)
        self._block = block

    @abstractmethod
    def item(self, done: bool) -> Json:
        """Without its id and status."""

    def opening(self) -> Iterator[Step]:
        yield from ()

    @abstractmethod
    def more(self, piece: str) -> Iterator[Step]: ...

    @abstractmethod
    def closing(self) -> Iterator[Step]: ...


class _OnePart(OutputItem):
    part_type: str
    part_fields: Json
    event_fields: Json

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self._block.text, **self.part_fields}

    def opening(self) -> Iterator[Step]:
        yield "content_part.added", {"content_index": 0, "part": self._part()}

    def more(self, piece: str) -> Iterator[Step]:
        yield f"{self.part_type}.delta", {"content_index": 0, "delta": piece, **self.event_fields}

    def closing(self) -> Iterator[Step]:
        yield f"{self.part_type}.done", {"content_index": 0, "text": self._block.text, **self.event_fields}
        yield "content_part.done", {"content_index": 0, "part": self._part()}


class TextOutput(_OnePart):
    id_prefix, part_type = "msg", "output_text"
    part_fields, event_fields = {"annotations": [], "logprobs": []}, {"logprobs": []}

    def item(self, done: bool) -> Json:
        return {"type": "message", "role": "assistant", "content": [self._part()] if done else []}


class ReasoningOutput(_OnePart):
    id_prefix, part_type = "rs", "reasoning_text"
    part_fields, event_fields = {}, {}

    def __init__(self, response_id: str, block: Block, sealed: bool) -> None:
        super().__init__(response_id, block)
        self._sealed = sealed

    def item(self, done: bool) -> Json:
        item = {"type": "reasoning", "summary": [], "content": [self._part()] if done else []}
        return item | ({"encrypted_content": seal(self._block.text)} if done and self._sealed else {})


class FunctionCallOutput(OutputItem):
    id_prefix = "fc"

    def __init__(self, response_id: str, block: Block, origin: ToolOrigin) -> None:
        super().__init__(response_id, block)
        self._names = {"call_id": block.call_id, "name": origin.name}
        if origin.namespace:
            self._names["namespace"] = origin.namespace

    def item(self, done: bool) -> Json:
        return {"type": "function_call", **self._names, "arguments": self._block.text}

    def more(self, piece: str) -> Iterator[Step]:
        yield "function_call_arguments.delta", {"delta": piece}

    def closing(self) -> Iterator[Step]:
        yield "function_call_arguments.done", {"name": self._names["name"], "arguments": self._block.text}


class CustomCallOutput(FunctionCallOutput):
    id_prefix = "ctc"

    def __init__(self, response_id: str, block: Block, origin: ToolOrigin) -> None:
        super().__init__(response_id, block, origin)
        self._reader = CustomToolInput()

    def item(self, done: bool) -> Json:
        return {"type": "custom_tool_call", **self._names, "input": CustomToolInput().feed(self._block.text)}

    def more(self, piece: str) -> Iterator[Step]:
        if text := self._reader.feed(piece):
            yield "custom_tool_call_input.delta", {"delta": text}

    def closing(self) -> Iterator[Step]:
        yield "custom_tool_call_input.done", {"input": self.item(done=True)["input"]}


_ECHOED = (
    "instructions", "previous_response_id", "store", "max_output_tokens", "tools", "tool_choice",
    "parallel_tool_calls", "metadata", "prompt_cache_key", "truncation",
)  # fmt: skip


class ResponsesWriter(BlockWriter):
    _output: OutputItem

    def __init__(
        self, model: str, body: ResponsesRequest, toolbox: ToolSet, keep: Callable[[Json], bool] | None
    ) -> None:
        """`keep` stores the finished response, before the client can know that it is finished."""
        super().__init__(toolbox.warnings)
        if body.text.verbosity not in (None, "medium"):
            self._warnings.append("text.verbosity has no effect on this model.")
        self._body, self._origins, self._keep = body, toolbox.origins, keep
        self._numbers = count()
        self.reply = _new_response(model, body)

    def _start(self, prompt_tokens: int) -> Iterator[Json]:
        yield self._event("created", response=self.reply)
        yield self._event("in_progress", response=self.reply)

    def _open(self, block: Block) -> Iterator[Json]:
        output = self._output = self._output_for(block)
        item = {"id": output.id, **output.item(done=False), "status": "in_progress"}
        yield self._event("output_item.added", output_index=block.index, item=item)
        yield from self._steps(block, output.opening())

    def _output_for(self, block: Block) -> OutputItem:
        response_id = self.reply["id"]
        if block.kind == "text":
            return TextOutput(response_id, block)
        if block.kind == "reasoning":
            return ReasoningOutput(response_id, block, "reasoning.encrypted_content" in self._body.include)
        origin = self._origins.get(block.name, ToolOrigin(block.name))
        return (CustomCallOutput if origin.custom else FunctionCallOutput)(response_id, block, origin)

    def _extend(self, block: Block, piece: str) -> Iterator[Json]:
        return self._steps(block, self._output.more(piece))

    def _close(self, block: Block) -> Iterator[Json]:
        output = self._output
        yield from self._steps(block, output.closing())
        item = {
            "id": output.id,
            **output.item(done=True),
            "status": "incomplete" if block.cut else "completed",
        }
        self.reply["output"].append(item)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _end(self, last: Delta, usage: Usage) -> Iterator[Json]:
        if last.finish_reason == "length":
            self.reply |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            self.reply |= {"status": "completed", "completed_at": int(time.time())}
        self.reply["usage"] = _usage(usage)
        if self._keep:
            self.reply["store"] = self._keep(self.reply)
        yield self._event(self.reply["status"], response=self.reply)

    def failure(self, error: HttpError) -> bytes:
        self.reply |= {
            "status": "failed",
            "error": {"code": error.code or "server_error", "message": str(error)},
        }
        return encoding.named_event(self._event("failed", response=self.reply))

    def heartbeat(self) -> bytes:
        # Codex times the gaps between events, and a comment is none.
        return encoding.named_event(self._event("in_progress", response=self.reply))

    def _steps(self, block: Block, steps: Iterable[Step]) -> Iterator[Json]:
        for kind, fields in steps:
            yield self._event(kind, item_id=self._output.id, output_index=block.index, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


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
        **{name: getattr(body, name) for name in _ECHOED},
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
