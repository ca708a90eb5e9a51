"""The KV cache operations that the prefix cache queues and the model runner applies."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from corral.core.types import KVState
from corral.engine.tokens import Tokens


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
    slot: int
    end: int


@dataclass(frozen=True)
class ShiftKV:
    """Put `seam` in place of a longer span of a lane, and move all that follows down."""

    slot: int
    start: int
    end: int
    seam: Tokens


@dataclass(frozen=True)
class SaveCheckpoint:
    slot: int
    checkpoint: Checkpoint


@dataclass(frozen=True)
class RestoreCheckpoint:
    slot: int
    checkpoint: Checkpoint


@dataclass(frozen=True)
class OffloadKV:
    """Offer a lane to the tiers below the pool, before it is emptied."""

    slot: int
    cache_salt: str
    tokens: Tokens
    checkpoints: Mapping[int, Checkpoint]


@dataclass(frozen=True)
class LoadKV:
    """Give a lane that ends at `start` the piece's cells up to `end`."""

    slot: int
    piece: KVBlock
    start: int
    end: int


KVOp = CopyKV | TruncateKV | ShiftKV | SaveCheckpoint | RestoreCheckpoint | OffloadKV | LoadKV
