"""Carries out plans in a model's memory, and times them."""

import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Protocol

import numpy as np

from corral.core.types import Floats, KVState, Positions
from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.offload import OffloadCache
from corral.engine.kv_cache.ops import (
    CopyKV,
    KVOp,
    LoadKV,
    OffloadKV,
    RestoreCheckpoint,
    SaveCheckpoint,
    ShiftKV,
    TruncateKV,
)
from corral.engine.sched.cost_model import BatchShape, StepCostModel
from corral.engine.sched.output import SchedulerOutput
from corral.engine.tokens import position

# With nothing to do but wait for an image, this is how late a new request or a cancel may be noticed.
_ENCODER_WAIT_SECONDS = 0.02
_NO_LOGITS = np.empty((0, 0), np.float32)


class ModelExecutor(Protocol):
    """`corral.llama.context.Context`, or the tests' fake that raises wherever libllama would go wrong."""

    def copy_kv(self, source: int, target: int, start: int, end: int) -> None: ...
    def truncate_kv(self, sequence: int, end: int) -> None: ...
    def shift_kv(self, sequence: int, start: int, end: int, seam: Sequence[int], spare: int) -> None: ...
    def save_state(self, sequence: int, *, running_only: bool) -> KVState: ...
    def restore_state(self, sequence: int, state: KVState, *, running_only: bool) -> None: ...
    def add(self, sequence: int, position: int, tokens: Sequence[int], outputs: int) -> None: ...
    def set_adapters(self, scales: Sequence[float]) -> None: ...
    def decode(self) -> Floats: ...
    def decode_image(
        self, sequence: int, embeddings: Floats, positions: Positions, *, causal: bool
    ) -> None: ...


class UnusableStateError(Exception):
    """libllama refused a stored state. The plan was cut short, so the books and the memory disagree."""


class ModelRunner:
    def __init__(
        self,
        memory: ModelExecutor,
        config: SchedulerConfig,
        costs: StepCostModel,
        store: OffloadCache | None = None,
    ) -> None:
        self.config, self.costs, self.store = config, costs, store
        self.clock = time.perf_counter
        self._memory = memory
        self._adapters: tuple[float, ...] = ()

    def run(self, plan: SchedulerOutput) -> list[Floats]:
        """The logits of each run, valid until the next step."""
        if plan.adapters != self._adapters:
            self._adapters = plan.adapters
            self._memory.set_adapters(plan.adapters)
        started = self.clock()
        for move in plan.moves:
            self._move(move)
            if isinstance(move, OffloadKV | LoadKV | ShiftKV):
                started = self.clock()
        if not plan.runs:
            wait(plan.awaited, _ENCODER_WAIT_SECONDS, FIRST_COMPLETED)
            return []
        texts = []
        for run in plan.runs:
            if image := run.image:
                self._memory.decode_image(run.slot, image.embeddings, image.positions, causal=image.causal)
                started = self.clock()
            else:
                texts.append(run)
        if not texts:
            return [_NO_LOGITS] * len(plan.runs)
        for run in texts:
            self._memory.add(run.slot, run.position, run.tokens, run.outputs)
        rows = self._memory.decode()
        self.costs.observe(BatchShape.of(texts), self.clock() - started)
        logits = []
        for run in plan.runs:
            logits.append(rows[: run.outputs])
            rows = rows[run.outputs :]
        return logits

    def _move(self, move: KVOp) -> None:
        memory = self._memory
        match move:
            case CopyKV(source, target, end):
                memory.copy_kv(source, target, 0, end)
            case TruncateKV(slot, end):
                memory.truncate_kv(slot, end)
            case ShiftKV(slot, start, end, seam):
                memory.shift_kv(slot, start, end, seam, spare=self.config.slots)
            case SaveCheckpoint(slot, checkpoint):
                checkpoint.state = memory.save_state(slot, running_only=True)
            case RestoreCheckpoint(slot, checkpoint):
                assert checkpoint.state is not None
                memory.restore_state(slot, checkpoint.state, running_only=True)
            case OffloadKV() if self.store:
                self.store.keep(move, lambda start, end: self._save(move, start, end))
            case LoadKV():
                try:
                    self._load(move)
                except RuntimeError as error:
                    raise UnusableStateError(str(error)) from None

    # libllama saves and restores only whole sequences. With plain attention, a range of one goes through a spare id.

    def _save(self, spill: OffloadKV, start: int, end: int) -> KVState:
        memory, spare = self._memory, self.config.slots
        if self.config.checkpointed:
            return memory.save_state(spill.slot, running_only=False)
        memory.copy_kv(spill.slot, spare, position(spill.tokens, start), position(spill.tokens, end))
        state = memory.save_state(spare, running_only=False)
        memory.truncate_kv(spare, 0)
        return state

    def _load(self, load: LoadKV) -> None:
        memory, spare = self._memory, self.config.slots
        if self.config.checkpointed:
            memory.restore_state(load.slot, load.piece.state, running_only=False)
            return
        memory.restore_state(spare, load.piece.state, running_only=False)
        memory.copy_kv(spare, load.slot, load.start, load.end)
        memory.truncate_kv(spare, 0)
