"""A reply as a list of blocks, each a run of reasoning, of text or of one call's arguments."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.apis.common.stream import ResponseWriter, warned
from corral.core.events import CallDelta, Delta, Done, Event, Started, Usage

Kind = Literal["reasoning", "text", "call"]
_NO_CALL = CallDelta(0)


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    cut: bool = False
    """The reply ran out of tokens in this block."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ResponseWriter):
    """A dialect gives the events for each step, and builds up `reply` as it goes: the whole is the stream collected."""

    reply: Json

    def __init__(self, warnings: Sequence[str]) -> None:
        self._warnings = list(warnings)
        self._block: Block | None = None
        self._last = Delta(0)

    @abstractmethod
    def _start(self, prompt_tokens: int) -> Iterable[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _extend(self, block: Block, piece: str) -> Iterable[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _end(self, last: Delta, usage: Usage) -> Iterable[Json]: ...

    def frame(self, event: Event) -> bytes:
        return b"".join(map(encoding.named_event, self._take(event)))

    def whole(self, events: Sequence[Event]) -> Json:
        for event in events:
            list(self._take(event))
        return self.reply

    def _take(self, event: Event) -> Iterator[Json]:
        match event:
            case Started():
                yield from self._start(event.prompt_tokens)
            case Delta():
                self._last = event
                self._warnings += filter(None, [event.warning])
                if event.text or event.reasoning or event.call:
                    yield from self._write(event)
            case Done():
                if self._block:
                    self._block.cut = self._last.finish_reason == "length"
                    yield from self._close(self._block)
                self.reply |= warned(*self._warnings, event.warning)
                yield from self._end(self._last, event.usage)

    def _write(self, delta: Delta) -> Iterator[Json]:
        block, call = self._block, delta.call or _NO_CALL
        kind: Kind = "call" if delta.call else "text" if delta.text else "reasoning"
        if not block or block.kind != kind or call.id:
            yield from self._close(block) if block else ()
            block = self._block = Block(block.index + 1 if block else 0, kind, call.id or "", call.name or "")
            yield from self._open(block)
        if piece := delta.text or delta.reasoning or call.arguments:
            block.pieces.append(piece)
            yield from self._extend(block, piece)
