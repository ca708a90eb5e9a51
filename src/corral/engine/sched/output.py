"""One step as plain data. A lane's places are libllama's positions here, which fall behind its tokens with M-RoPE."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from msgspec import Struct

from corral.core.types import Positions
from corral.engine.tokens import Tokens
from corral.llama.context import Floats, KVState


@dataclass(eq=False)
class Checkpoint:
    """A lane's running state (window, recurrence) at one length. Filled when its `SaveCheckpoint` is carried out."""

    state: KVState | None = None


def resume_point(checkpoints: Iterable[int], tip: int, limit: int) -> int:
    """The furthest, up to `limit`, that state which cannot be cut can resume."""
    return max((point for point in (*checkpoints, tip) if point <= limit), default=0)


@dataclass(frozen=True)
class KVBlock:
    """The saved state of `tokens`, which follow `start` others."""

    start: int
    tokens: Tokens
    state: KVState
    checkpoints: Mapping[int, KVState]


@dataclass(frozen=True)
class CopyKV:
    source: int
    target: int
    end: int


@dataclass(frozen=True)
class TruncateKV:
    lane: int
    end: int


@dataclass(frozen=True)
class ShiftKV:
    """Put `seam` in place of a longer span of a lane, and move all that follows down."""

    lane: int
    start: int
    end: int
    seam: Tokens


@dataclass(frozen=True)
class SaveCheckpoint:
    lane: int
    checkpoint: Checkpoint


@dataclass(frozen=True)
class RestoreCheckpoint:
    lane: int
    checkpoint: Checkpoint


@dataclass(frozen=True)
class OffloadKV:
    """Offer a lane to the tiers below the pool, before it is emptied."""

    lane: int
    scope: str
    tokens: Tokens
    checkpoints: Mapping[int, Checkpoint]


@dataclass(frozen=True)
class LoadKV:
    """Give a lane that ends at `start` the piece's cells up to `end`."""

    lane: int
    piece: KVBlock
    start: int
    end: int


KVOp = CopyKV | TruncateKV | ShiftKV | SaveCheckpoint | RestoreCheckpoint | OffloadKV | LoadKV


class ImageCells(Struct, frozen=True):
    embeddings: Floats
    positions: Positions
    causal: bool


class ScheduledChunk(Struct, frozen=True):
    lane: int
    position: int
    tokens: Tokens
    outputs: int
    """How many of the last tokens give logits."""
    image: ImageCells | None = None
    """What the tokens stand for, if they are an image's."""


class SchedulerOutput(Struct, frozen=True):
    moves: Sequence[KVOp]
    runs: Sequence[ScheduledChunk]
    awaited: Sequence[Future[Floats]] = ()
    """The images that sequences are held up by, while they are encoded."""
    adapters: tuple[float, ...] = ()
