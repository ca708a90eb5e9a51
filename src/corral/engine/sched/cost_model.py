"""Predicts how long a step takes on this machine and model, by learning from the steps that run.

A step's time is the device's and then the host's, which samples from each output and makes its text.

    seconds = base(tokens) + base(1) * further passes + per_output * outputs + per_cell * cells attended to

`base` is far from linear, since the kernels change with the batch size, so it is an interpolated table. A Kalman
filter estimates all these weights. It expects similar sizes to cost about the same, and heat or a busy neighbor to
slow all sizes together, which keeps their ratios right while only one size runs.
"""

from bisect import bisect_right
from collections.abc import Iterable

import numpy as np
from msgspec import Struct

from corral.engine.device_profile import DeviceProfile
from corral.engine.sched.output import ScheduledChunk

# The batch sizes in the table of `base`. Their weights come first, and the three other weights follow.
_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 2048)
_PER_OUTPUT, _PER_CELL, _PER_PREFILL_CELL = range(len(_SIZES), len(_SIZES) + 3)
# These three at first, as shares of what a second token costs. They are optimistic, so that a size is tried before
# it is ruled out.
_INITIAL_RATES = (1 / 20, 1 / 2000, 1 / 5500)
# Attention is cheaper for each token of a prefill than of a decode. This size divides the two.
_LARGE_BATCH = 64
# The relative error of one timing.
_NOISE = 0.15
# The relative drift in one step of all the weights together, and of each weight alone.
_COMMON_DRIFT, _OWN_DRIFT = 0.03, 0.003
# No step with an output costs less than one token. If one is this many times faster, the first timing was a stall.
_STALL_FACTOR = 4
# After this many steps of one size in a row, only one in this many updates the filter.
_REPEAT_STRIDE = 8


class BatchShape(Struct, frozen=True):
    """The properties of a batch that its cost depends on."""

    tokens: int
    outputs: int
    """The number of rows of logits."""
    cells: float
    """The number of KV cells attended to, summed over the tokens."""
    passes: int = 1
    """The number of passes over the weights. A recurrent model takes one for each different length of chunk."""

    @classmethod
    def of(cls, chunks: Iterable[ScheduledChunk], *, recurrent: bool) -> "BatchShape":
        tokens = outputs = cells = 0
        lengths = set()
        for chunk in chunks:
            lengths.add(count := len(chunk.tokens))
            tokens += count
            outputs += chunk.outputs
            cells += count * (chunk.position + count // 2)
        return cls(tokens, outputs, cells, len(lengths) if recurrent else 1)


class StepCostModel:
    """An online estimate of the duration of a step, given the shape of its batch."""

    def __init__(self, one_token_seconds: float, device: DeviceProfile) -> None:
        self._batch_exponent = device.batch_exponent
        self._start_from(one_token_seconds)

    def _start_from(self, one_token_seconds: float) -> None:
        """Guess every weight from one timing."""
        self._first_timing = one_token_seconds
        base = np.array(_SIZES) ** self._batch_exponent
        self._weights = one_token_seconds * np.append(base, (base[1] - base[0]) * np.array(_INITIAL_RATES))
        self._min_weights = self._weights / 1000
        correlation = np.eye(len(self._weights))
        correlation[: len(_SIZES), : len(_SIZES)] = np.sqrt(
            np.minimum.outer(_SIZES, _SIZES) / np.maximum.outer(_SIZES, _SIZES)
        )
        self._covariance = (correlation + 1) / 2 * np.outer(self._weights, self._weights)
        self._drift = _COMMON_DRIFT**2 + _OWN_DRIFT**2 * correlation
        self._last_tokens = self._repeats = 0
        self._weight_list: list[float] = self._weights.tolist()
        """A copy of the weights that is faster to index than the array."""

    def seconds(self, shape: BatchShape) -> float:
        """Predict the duration of one step."""
        return sum(self._weight_list[index] * amount for index, amount in self._terms(shape).items())

    def prefill_seconds(self, start: int, end: int, token_budget: int) -> float:
        """Predict the time to prefill the tokens from `start` to `end`, in chunks of `token_budget`."""
        chunk = min(end - start, token_budget)
        return self.seconds(BatchShape(chunk, 0, chunk * (start + end) / 2)) * (end - start) / chunk

    def observe(self, shape: BatchShape, seconds: float) -> None:
        """Update the weights with the measured duration of a step."""
        if shape.outputs and 0 < seconds < self._first_timing / _STALL_FACTOR:
            # The filter would correct only the sizes that run, and the others would look too dear to be tried.
            self._start_from(seconds)
            return
        # Most steps are like the one before, and an update costs a hundredth of a small model's step.
        self._repeats = self._repeats + 1 if shape.tokens == self._last_tokens else 0
        self._last_tokens = shape.tokens
        if self._repeats > _REPEAT_STRIDE and self._repeats % _REPEAT_STRIDE:
            return
        weights, terms = self._weights, np.zeros(len(self._weights))
        for index, amount in self._terms(shape).items():
            terms[index] = amount
        self._covariance += self._drift * weights * weights[:, None]
        predicted, spread = self.seconds(shape), self._covariance @ terms
        error = seconds - predicted
        # A timing that is off by more than three standard deviations is an outlier, and counts for less.
        variance = max(float(terms @ spread) + _NOISE**2 * seconds * predicted, (error / 3) ** 2)
        self._covariance -= spread * spread[:, None] / variance
        self._weights = np.maximum(weights + spread * (error / variance), self._min_weights)
        self._weight_list = self._weights.tolist()

    def _terms(self, shape: BatchShape) -> dict[int, float]:
        """Return the coefficient of each weight that the batch's cost involves, by the weight's index."""
        high = min(bisect_right(_SIZES, shape.tokens), len(_SIZES) - 1)
        fraction = (shape.tokens - _SIZES[high - 1]) / (_SIZES[high] - _SIZES[high - 1])
        per_cell = _PER_PREFILL_CELL if shape.tokens >= _LARGE_BATCH else _PER_CELL
        terms = {high - 1: 1 - fraction, high: fraction, _PER_OUTPUT: shape.outputs, per_cell: shape.cells}
        terms[0] = terms.get(0, 0) + shape.passes - 1
        return terms
