"""One step as plain data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct

from corral.engine.tokens import Tokens
from corral.llama.context import State


@dataclass(eq=False)
class Checkpoint:
    """A lane's running state (window, recurrence) at one length. Filled when its `Save` is carried out."""

    state: State | None = None


def resume_point(checkpoints: Iterable[int], tip: int, limit: int) -> int:
    """The furthest, up to `limit`, that state which cannot be cut can resume."""
    return max((point for point in (*checkpoints, tip) if point <= limit), default=0)


@dataclass(frozen=True)
class Piece:
    """The saved state of `tokens`, which follow `start` others."""

    start: int
    tokens: Tokens
    state: State
    checkpoints: Mapping[int, State]


@dataclass(frozen=True)
class Share:
    source: int
    target: int
    end: int


@dataclass(frozen=True)
class Trim:
    lane: int
    end: int


@dataclass(frozen=True)
class Save:
    lane: int
    checkpoint: Checkpoint


@dataclass(frozen=True)
class Restore:
    lane: int
    checkpoint: Checkpoint


@dataclass(frozen=True)
class Spill:
    """Offer a lane to the tiers below the pool, before it is emptied."""

    lane: int
    scope: str
    tokens: Tokens
    checkpoints: Mapping[int, Checkpoint]


@dataclass(frozen=True)
class Load:
    """Give a lane that holds `start` tokens the piece's tokens up to `end`."""

    lane: int
    piece: Piece
    start: int
    end: int


Move = Share | Trim | Save | Restore | Spill | Load


class Run(Struct, frozen=True):
    lane: int
    position: int
    tokens: Tokens
    outputs: int
    """How many of the last tokens give logits."""


class Plan(Struct, frozen=True):
    moves: Sequence[Move]
    runs: Sequence[Run]
