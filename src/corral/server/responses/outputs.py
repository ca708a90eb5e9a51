"""The kinds of output item. Each has its own events between those that add it and finish it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from corral.apis.common.blocks import Block
from corral.apis.common.encoding import Json
from corral.apis.responses.store import item_id
from corral.apis.responses.tools import ToolOrigin
from corral.server.responses.free_text import CustomToolInput
from corral.server.sealed import seal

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
