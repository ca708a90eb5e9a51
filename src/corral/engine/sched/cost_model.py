"""What a step costs on this machine and model, learned from the steps that run.

    seconds = base(tokens) + per_output * outputs + per_cell * cells attended to

`base` is far from linear, since the kernels change with the size, so it is a table. A Kalman filter keeps all these
weights. It expects near sizes to be alike, and heat or a busy neighbour to slow all sizes together, which keeps their
ratios true while only one size runs.
"""

from bisect import bisect_right
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from corral.engine.sched.output import ScheduledChunk

_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512)
_PER_OUTPUT, _PER_CELL, _PER_TILED_CELL = range(len(_SIZES), len(_SIZES) + 3)
# In steps of one token. Hopeful, so that a size gets tried before it is ruled out.
_FIRST_GUESSES = (*(size**0.75 for size in _SIZES), 1 / 30, 1 / 3000, 1 / 8000)
# Relative: the error of one timing, and how far all weights together, and each alone, may drift in a step.
_NOISE, _COMMON_DRIFT, _OWN_DRIFT = 0.15, 0.03, 0.003

_REPEATS_LEARNED_FROM = 8


class BatchShape(Struct, frozen=True):
    tokens: int
    outputs: int
    cells: float
    """Summed over the tokens."""

    @classmethod
    def of(cls, runs: Iterable[ScheduledChunk]) -> "BatchShape":
        tokens = outputs = cells = 0
        for run in runs:
            count = len(run.tokens)
            tokens, outputs, cells = (
                tokens + count,
                outputs + run.outputs,
                cells + count * (run.position + count // 2),
            )
        return cls(tokens, outputs, cells)


class StepCostModel:
    def __init__(self, one_token_seconds: float, max_invariant_batch: int) -> None:
        self._max_invariant_batch = max_invariant_batch
        self._weights = one_token_seconds * np.array(_FIRST_GUESSES)
        self._floor = self._weights / 1000
        likeness = np.eye(len(_FIRST_GUESSES))
        likeness[: len(_SIZES), : len(_SIZES)] = np.sqrt(
            np.minimum.outer(_SIZES, _SIZES) / np.maximum.outer(_SIZES, _SIZES)
        )
        self._covariance = (likeness + 1) / 2 * np.outer(self._weights, self._weights)
        self._drift = _COMMON_DRIFT**2 + _OWN_DRIFT**2 * likeness
        self._last_tokens = self._repeats = 0
        self._listed: list[float] = self._weights.tolist()

    def _terms(self, work: BatchShape) -> dict[int, float]:
        """How much of each weight the work takes."""
        high = min(bisect_right(_SIZES, work.tokens), len(_SIZES) - 1)
        beyond = (work.tokens - _SIZES[high - 1]) / (_SIZES[high] - _SIZES[high - 1])
        per_cell = _PER_TILED_CELL if work.tokens > self._max_invariant_batch else _PER_CELL
        return {high - 1: 1 - beyond, high: beyond, _PER_OUTPUT: work.outputs, per_cell: work.cells}

    def seconds(self, work: BatchShape) -> float:
        return sum(self._listed[index] * amount for index, amount in self._terms(work).items())

    def prefill_seconds(self, start: int, end: int, token_budget: int) -> float:
        chunk = min(end - start, token_budget)
        return self.seconds(BatchShape(chunk, 0, chunk * (start + end) / 2)) * (end - start) / chunk

    def observe(self, work: BatchShape, seconds: float) -> None:
        # Most steps are like the one before, and the update costs a hundredth of a small model's step.
        self._repeats = self._repeats + 1 if work.tokens == self._last_tokens else 0
        self._last_tokens = work.tokens
        if self._repeats > _REPEATS_LEARNED_FROM and self._repeats % _REPEATS_LEARNED_FROM:
            return
        weights, terms = self._weights, np.zeros(len(self._weights))
        for index, amount in self._terms(work).items():
            terms[index] = amount
        self._covariance += self._drift * weights * weights[:, None]
        predicted, spread = self.seconds(work), self._covariance @ terms
        error = seconds - predicted
        # A timing more than three deviations out is taken for a hiccup, and counts for less.
        variance = max(float(terms @ spread) + _NOISE**2 * seconds * predicted, (error / 3) ** 2)
        self._covariance -= spread * spread[:, None] / variance
        self._weights = np.maximum(weights + spread * (error / variance), self._floor)
        self._listed = self._weights.tolist()
