"""A generation's events as a response, and as the events that build it."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from corral.apis.common import encoding
from corral.apis.common.blocks import Block, BlockWriter
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.responses.tools import ToolOrigin, ToolSet
from corral.core.events import Delta, Usage
from corral.server.responses import outputs
from corral.server.responses.bodies import ResponsesRequest

_ECHOED = (
    "instructions", "previous_response_id", "store", "max_output_tokens", "tools", "tool_choice",
    "parallel_tool_calls", "metadata", "prompt_cache_key", "truncation",
)  # fmt: skip


class ResponsesWriter(BlockWriter):
    _output: outputs.OutputItem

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

    def _output_for(self, block: Block) -> outputs.OutputItem:
        response_id = self.reply["id"]
        if block.kind == "text":
            return outputs.TextOutput(response_id, block)
        if block.kind == "reasoning":
            return outputs.ReasoningOutput(
                response_id, block, "reasoning.encrypted_content" in self._body.include
            )
        origin = self._origins.get(block.name, ToolOrigin(block.name))
        return (outputs.CustomCallOutput if origin.custom else outputs.FunctionCallOutput)(
            response_id, block, origin
        )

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

    def _steps(self, block: Block, steps: Iterable[outputs.Step]) -> Iterator[Json]:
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
