"""Carries out plans in a model's memory, and times them."""

import time
from collections.abc import Sequence
from typing import Protocol

from corral.engine.costs import StepCosts, Work
from corral.engine.limits import Limits
from corral.engine.plan import Load, Move, Plan, Restore, Save, Share, Spill, Trim
from corral.engine.tiers.store import Store
from corral.llama.context import Floats, State


class Memory(Protocol):
    """`corral.llama.context.Context`, or the tests' fake that raises wherever libllama would go wrong."""

    def share(self, source: int, target: int, start: int, end: int) -> None: ...
    def trim(self, sequence: int, end: int) -> None: ...
    def save(self, sequence: int, *, running_only: bool) -> State: ...
    def restore(self, sequence: int, state: State, *, running_only: bool) -> None: ...
    def add(self, sequence: int, position: int, tokens: Sequence[int], outputs: int) -> None: ...
    def decode(self) -> Floats: ...


class UnusableStateError(Exception):
    """libllama refused a stored state. The plan was cut short, so the books and the memory disagree."""


class Runner:
    def __init__(self, memory: Memory, limits: Limits, costs: StepCosts, store: Store | None = None) -> None:
        self.limits, self.costs, self.store = limits, costs, store
        self.clock = time.perf_counter
        self._memory = memory

    def run(self, plan: Plan) -> list[Floats]:
        """The logits of each run, valid until the next step."""
        started = self.clock()
        for move in plan.moves:
            self._move(move)
            if isinstance(move, Spill | Load):
                started = self.clock()
        if not plan.runs:
            return []
        for run in plan.runs:
            self._memory.add(run.lane, run.position, run.tokens, run.outputs)
        rows = self._memory.decode()
        self.costs.observe(Work.of(plan.runs), self.clock() - started)
        logits = []
        for run in plan.runs:
            logits.append(rows[: run.outputs])
            rows = rows[run.outputs :]
        return logits

    def _move(self, move: Move) -> None:
        memory = self._memory
        match move:
            case Share(source, target, end):
                memory.share(source, target, 0, end)
            case Trim(lane, end):
                memory.trim(lane, end)
            case Save(lane, checkpoint):
                checkpoint.state = memory.save(lane, running_only=True)
            case Restore(lane, checkpoint):
                assert checkpoint.state is not None
                memory.restore(lane, checkpoint.state, running_only=True)
            case Spill(lane) if self.store:
                self.store.keep(move, lambda start, end: self._save(lane, start, end))
            case Load():
                try:
                    self._load(move)
                except RuntimeError as error:
                    raise UnusableStateError(str(error)) from None

    # libllama saves and restores only whole sequences. With plain attention, a range of one goes through a spare id.

    def _save(self, lane: int, start: int, end: int) -> State:
        memory, spare = self._memory, self.limits.lanes
        if self.limits.checkpointed:
            return memory.save(lane, running_only=False)
        memory.share(lane, spare, start, end)
        state = memory.save(spare, running_only=False)
        memory.trim(spare, 0)
        return state

    def _load(self, load: Load) -> None:
        memory, spare = self._memory, self.limits.lanes
        if self.limits.checkpointed:
            memory.restore(load.lane, load.piece.state, running_only=False)
            return
        memory.restore(spare, load.piece.state, running_only=False)
        memory.share(spare, load.lane, load.start, load.end)
        memory.trim(spare, 0)
