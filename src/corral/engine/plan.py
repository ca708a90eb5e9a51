"""One step as plain data, and the function that carries it out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from corral.llama.context import Floats, State


@dataclass(eq=False)
class Checkpoint:
    """A lane's running state (window, recurrence) at one length. Filled when its `Save` is carried out."""

    state: State | None = None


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


Move = Share | Trim | Save | Restore


@dataclass(frozen=True)
class Run:
    lane: int
    position: int
    tokens: Sequence[int]
    outputs: int
    """How many of the last tokens give logits."""


@dataclass(frozen=True)
class Plan:
    moves: Sequence[Move]
    runs: Sequence[Run]


class Memory(Protocol):
    """`corral.llama.context.Context`, or the tests' fake that raises wherever libllama would go wrong."""

    def share(self, source: int, target: int, end: int) -> None: ...
    def trim(self, sequence: int, end: int) -> None: ...
    def save(self, sequence: int, *, running_only: bool) -> State: ...
    def restore(self, sequence: int, state: State, *, running_only: bool) -> None: ...
    def add(self, sequence: int, position: int, tokens: Sequence[int], outputs: int) -> None: ...
    def decode(self) -> Floats: ...


def carry_out(plan: Plan, memory: Memory) -> list[Floats]:
    """The logits of each run, valid until the next step."""
    for move in plan.moves:
        match move:
            case Share(source, target, end):
                memory.share(source, target, end)
            case Trim(lane, end):
                memory.trim(lane, end)
            case Save(lane, checkpoint):
                checkpoint.state = memory.save(lane, running_only=True)
            case Restore(lane, checkpoint):
                assert checkpoint.state is not None
                memory.restore(lane, checkpoint.state, running_only=True)
    for run in plan.runs:
        memory.add(run.lane, run.position, run.tokens, run.outputs)
    rows = memory.decode()
    logits = []
    for run in plan.runs:
        logits.append(rows[: run.outputs])
        rows = rows[run.outputs :]
    return logits
