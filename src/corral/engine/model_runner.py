"""Executes a scheduled step on a backend: first its KV cache operations, then the forward pass."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial
from typing import Protocol

import numpy as np

from corral.core.types import Floats, KVState, Positions
from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.offload import OffloadCache
from corral.engine.kv_cache.ops import (
    CopyKV,
    DropRunningState,
    KVOp,
    LoadKV,
    OffloadKV,
    RestoreCheckpoint,
    SaveCheckpoint,
    ShiftKV,
    TruncateKV,
)
from corral.engine.sched.cost_model import BatchShape, StepCostModel
from corral.engine.sched.output import ScheduledChunk, SchedulerOutput
from corral.engine.tokens import position

# How long an empty step waits for the image encoder, and so how late it may notice a new request or a cancel.
_ENCODER_WAIT_SECONDS = 0.02
_NO_LOGITS = np.empty((0, 0), np.float32)


class ModelExecutor(Protocol):
    """A model's forward pass and the operations on its KV cache. Ranges are in positions, and exclude their end.

    `corral.llama.context.Context` and the transformers backend implement it. So does the tests' fake, which
    raises wherever llama.cpp would go wrong.
    """

    def add(self, seq_id: int, position: int, tokens: Sequence[int], /, outputs: int) -> None:
        """Add tokens to the next batch. The last `outputs` of them get logits."""

    def launch(self) -> None:
        """Start the forward pass on the batch, if the device can compute while the host does other work."""

    def decode(self) -> Floats:
        """Finish the forward pass, and return the batch's rows of logits in the order they were added."""

    def decode_image(self, seq_id: int, embeddings: Floats, positions: Positions, /, *, causal: bool) -> None:
        """Run a separate forward pass on cells of an image."""

    def set_adapters(self, scales: Sequence[float], /) -> None:
        """Set the scale of each LoRA adapter. No scales means the scales as loaded."""

    def copy_kv(self, source: int, target: int, start: int, end: int, /) -> None:
        """Share a range of one sequence's cells with another sequence."""

    def truncate_kv(self, seq_id: int, end: int, /) -> None:
        """Drop a sequence's cells from `end` on."""

    def drop_running_state(self, seq_id: int, /) -> None:
        """Drop a sequence's sliding-window and recurrent state, and keep its cells of full attention."""

    def shift_kv(self, seq_id: int, start: int, end: int, replacement: Sequence[int], /, spare: int) -> None:
        """Replace a range with fewer tokens and shift the later cells down. `spare` is an unused sequence id."""

    def save_state(self, seq_id: int, /, *, partial_only: bool) -> KVState:
        """Copy out a sequence's state, or with `partial_only` just its sliding-window and recurrent parts."""

    def restore_state(self, seq_id: int, state: KVState, /, *, partial_only: bool) -> None:
        """Restore what `save_state` returned. Raise RuntimeError if the state is refused."""


class UnusableStateError(Exception):
    """The backend refused an offloaded state.

    The step was cut short, so the prefix cache's bookkeeping no longer matches the KV cache.
    """


class ModelRunner:
    """Executes each `SchedulerOutput` through a `ModelExecutor`, and reports its time to the cost model."""

    def __init__(
        self,
        executor: ModelExecutor,
        config: SchedulerConfig,
        costs: StepCostModel,
        offload_cache: OffloadCache | None = None,
    ) -> None:
        self.config, self.costs, self.offload_cache = config, costs, offload_cache
        self.clock = time.perf_counter
        self._executor = executor
        self._adapters: tuple[float, ...] = ()
        self._timed: tuple[BatchShape, float] | None = None
        """The batch of the step that is being timed, and when the step started."""

    def execute(self, batch: SchedulerOutput, meanwhile: Callable[[], None] = lambda: None) -> list[Floats]:
        """Run one step and return the logits of each chunk, which are valid until the next step.

        If the step has text to compute, `meanwhile` is called between its launch and the wait for the device.
        """
        executor = self._executor
        if batch.adapters != self._adapters:
            self._adapters = batch.adapters
            executor.set_adapters(batch.adapters)
        # The clock restarts after slow work that the cost model does not predict.
        started = self.clock()
        for op in batch.kv_ops:
            self._apply(op)
            if isinstance(op, OffloadKV | LoadKV | ShiftKV):
                started = self.clock()
        if not batch.chunks:
            wait(batch.pending_images, _ENCODER_WAIT_SECONDS, FIRST_COMPLETED)
            return []
        text_chunks = []
        for chunk in batch.chunks:
            if image := chunk.image:
                executor.decode_image(chunk.slot, image.embeddings, image.positions, causal=image.causal)
                started = self.clock()
            else:
                text_chunks.append(chunk)
        if not text_chunks:
            return [_NO_LOGITS] * len(batch.chunks)
        early = batch.num_early_chunks
        logits = [rows.copy() for rows in self._decode(batch.chunks[:early])] if early else []
        logits += self._decode(batch.chunks[early:], meanwhile)
        self._timed = BatchShape.of(text_chunks, recurrent=self.config.recurrent), started
        return logits

    def _decode(
        self, chunks: Sequence[ScheduledChunk], meanwhile: Callable[[], None] = lambda: None
    ) -> list[Floats]:
        """Compute the text among some chunks as one batch. Return each chunk's logits, valid until the next batch."""
        executor, rows = self._executor, _NO_LOGITS
        if text_chunks := [chunk for chunk in chunks if not chunk.image]:
            for chunk in text_chunks:
                executor.add(chunk.slot, chunk.position, chunk.tokens, chunk.outputs)
            executor.launch()
            meanwhile()
            rows = executor.decode()
        logits = []
        for chunk in chunks:
            logits.append(rows[: chunk.outputs])
            rows = rows[chunk.outputs :]
        return logits

    def finish_step(self) -> None:
        """Tell the cost model how long the step took, now that the host has also sampled from its logits."""
        if self._timed:
            (shape, started), self._timed = self._timed, None
            self.costs.observe(shape, self.clock() - started)

    def _apply(self, op: KVOp) -> None:
        executor = self._executor
        match op:
            case CopyKV(source, target, end, start):
                executor.copy_kv(source, target, start, end)
            case DropRunningState(slot):
                executor.drop_running_state(slot)
            case TruncateKV(slot, end):
                executor.truncate_kv(slot, end)
            case ShiftKV(slot, start, end, replacement):
                executor.shift_kv(slot, start, end, replacement, spare=self.config.spare_id)
            case SaveCheckpoint(slot, checkpoint):
                checkpoint.state = executor.save_state(slot, partial_only=True)
            case RestoreCheckpoint(slot, checkpoint):
                assert checkpoint.state is not None
                restore = self._restore_offloaded if checkpoint.was_offloaded else executor.restore_state
                restore(slot, checkpoint.state, partial_only=True)
            case OffloadKV() if self.offload_cache:
                self.offload_cache.offload(op, partial(self._save_block, op))
            case LoadKV():
                self._load_block(op)

    def _save_block(self, op: OffloadKV, start: int, end: int) -> KVState:
        """Copy out the state of a range of a slot's tokens.

        llama.cpp saves and restores only whole sequences, so the range goes through the spare sequence id.
        """
        executor, spare = self._executor, self.config.spare_id
        executor.copy_kv(op.slot, spare, position(op.tokens, start), position(op.tokens, end))
        state = executor.save_state(spare, partial_only=False)
        executor.truncate_kv(spare, 0)
        return state

    def _load_block(self, op: LoadKV) -> None:
        """Restore a block that `_save_block` saved, by the same route."""
        executor, spare = self._executor, self.config.spare_id
        self._restore_offloaded(spare, op.block.state, partial_only=False)
        executor.copy_kv(spare, op.slot, op.start, op.end)
        executor.truncate_kv(spare, 0)

    def _restore_offloaded(self, seq_id: int, state: KVState, /, *, partial_only: bool) -> None:
        try:
            self._executor.restore_state(seq_id, state, partial_only=partial_only)
        except RuntimeError as error:
            raise UnusableStateError(str(error)) from None
