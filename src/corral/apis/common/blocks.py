"""The base of the writers whose reply is a list of blocks: Anthropic's Messages and OpenAI's Responses."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.apis.common.stream import ResponseWriter, warned
from corral.core.events import CallDelta, Delta, Done, Event, Started, Usage

BlockKind = Literal["reasoning", "text", "call"]
_NO_CALL = CallDelta(0)


@dataclass
class Block:
    """An unbroken run of reasoning, of text, or of one tool call's arguments."""

    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    """The tool's name, in a tool call."""
    pieces: list[str] = field(default_factory=list)
    incomplete: bool = False
    """The reply ran out of tokens in this block."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ResponseWriter):
    """Groups a generation's deltas into blocks, and calls a hook for each step.

    Each hook gives the API's events for its step, and builds up `reply` as it goes. A whole reply runs the same
    hooks and drops their events, so it cannot differ from the streamed one.
    """

    reply: Json

    def __init__(self, warnings: Sequence[str]) -> None:
        self._warnings = list(warnings)
        self._block: Block | None = None
        self._last = Delta(0)

    @abstractmethod
    def start_reply(self, prompt_tokens: int) -> Iterable[Json]: ...

    @abstractmethod
    def open_block(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def extend_block(self, block: Block, piece: str) -> Iterable[Json]: ...

    @abstractmethod
    def close_block(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def end_reply(self, last: Delta, usage: Usage) -> Iterable[Json]: ...

    def frame(self, event: Event) -> bytes:
        return b"".join(map(encoding.named_event, self._on_event(event)))

    def whole(self, events: Sequence[Event]) -> Json:
        for event in events:
            list(self._on_event(event))
        return self.reply

    def _on_event(self, event: Event) -> Iterator[Json]:
        match event:
            case Started():
                yield from self.start_reply(event.prompt_tokens)
            case Delta():
                self._last = event
                if event.warning:
                    self._warnings.append(event.warning)
                if event.text or event.reasoning or event.call:
                    yield from self._on_delta(event)
            case Done():
                if self._block:
                    self._block.incomplete = self._last.finish_reason == "length"
                    yield from self.close_block(self._block)
                self.reply |= warned(*self._warnings, event.warning)
                yield from self.end_reply(self._last, event.usage)

    def _on_delta(self, delta: Delta) -> Iterator[Json]:
        block, call = self._block, delta.call or _NO_CALL
        kind: BlockKind = "call" if delta.call else "text" if delta.text else "reasoning"
        if not block or block.kind != kind or call.id:
            if block:
                yield from self.close_block(block)
            index = block.index + 1 if block else 0
            block = self._block = Block(index, kind, call_id=call.id or "", name=call.name or "")
            yield from self.open_block(block)
        if piece := delta.text or delta.reasoning or call.arguments:
            block.pieces.append(piece)
            yield from self.extend_block(block, piece)
