"""Chunked prefill: chooses each step's token budget, so that prefills are fast and decodes do not stall."""

from bisect import bisect_left
from weakref import WeakKeyDictionary

from corral.engine.config import SchedulerConfig
from corral.engine.sched.cost_model import BatchShape, StepCostModel
from corral.engine.sequence import Sequence

# The budgets that are considered besides the full one.
_CHUNK_SIZES = (16, 24, 32, 64, 128, 256, 512, 1024)
# The fraction by which a prefill may be slowed, to lower the inter-token latency of the decodes beside it.
_MAX_PREFILL_SLOWDOWN = 0.5
# The fraction of its own duration for which a prefill may be postponed instead. It is more, as no work is wasted.
_MAX_PREFILL_DELAY = 0.75
# The number of positions along a prompt at which its cost is estimated.
_DEPTH_SAMPLES = 6


class ChunkedPrefillPolicy:
    """Trades the speed of prefills against the inter-token latency of the decodes that share their steps."""

    def __init__(self, config: SchedulerConfig, costs: StepCostModel) -> None:
        self._config, self._costs = config, costs
        self._delay_seconds: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()
        """How long each prefill has been postponed so far."""

    def plan_step(self, running: list[Sequence]) -> int:
        """Return the next step's token budget. Call this once per step, since it counts the delay of prefills."""
        prefills = [one for one in running if not one.is_decoding and one.num_uncomputed_tokens]
        decodes = prefills and [one for one in running if one.is_decoding and one.num_uncomputed_tokens]
        if not decodes:
            return self._config.token_budget
        attended_cells = sum(decode.num_computed_tokens for decode in decodes)
        step_seconds = self._costs.seconds(BatchShape(len(decodes), len(decodes), attended_cells))
        remaining_steps = max(decode.max_length - len(decode.tokens) for decode in decodes)
        if not all(self._can_wait(prefill, step_seconds * remaining_steps) for prefill in prefills):
            return self._mixed_budget(prefills, decodes)
        # The decodes must end so soon that every prefill can wait for that, and then no decode is slowed at all.
        for prefill in prefills:
            self._delay_seconds[prefill] = self._delay_seconds.get(prefill, 0) + step_seconds
        return sum(decode.num_uncomputed_tokens for decode in decodes)

    def _can_wait(self, prefill: Sequence, seconds: float) -> bool:
        duration = self._costs.prefill_seconds(
            prefill.num_computed_tokens, len(prefill.tokens), self._config.token_budget
        )
        return self._delay_seconds.get(prefill, 0) + seconds <= _MAX_PREFILL_DELAY * duration

    def _mixed_budget(self, prefills: list[Sequence], decodes: list[Sequence]) -> int:
        """Choose the chunk size that minimizes inter-token latency while slowing the prefill by at most 50%.

        One latency target holds for the whole of the longest prompt. Tokens cost more the deeper they lie, so
        its chunks start large and shrink.
        """
        full, passes = self._config.token_budget, 2 if self._config.recurrent else 1
        decode_tokens = sum(decode.num_uncomputed_tokens for decode in decodes)
        sizes = [*(size for size in _CHUNK_SIZES if 2 * decode_tokens <= size < full), full]

        def step_seconds_at(depth: float) -> dict[int, float]:
            shapes = (BatchShape(size, len(decodes), size * depth, passes) for size in sizes)
            return {shape.tokens: self._costs.seconds(shape) for shape in shapes}

        def best_size(latency: float, step_seconds: dict[int, float]) -> int:
            allowed = [size for size in sizes if step_seconds[size] <= latency] or sizes[:1]
            return min(allowed, key=lambda size: step_seconds[size] / size)

        longest = max(prefills, key=lambda prefill: len(prefill.tokens))
        start, end = longest.num_cached_tokens or 0, len(longest.tokens)
        depths = [start + (end - start) * (i + 0.5) / _DEPTH_SAMPLES for i in range(_DEPTH_SAMPLES)]
        samples = [step_seconds_at(depth) for depth in depths]

        def prefill_cost(latency: float) -> float:
            return sum(sample[size := best_size(latency, sample)] / size for sample in samples)

        unnoticed = self._config.device.unnoticed_latency_seconds
        latencies = sorted({max(seconds, unnoticed) for sample in samples for seconds in sample.values()})
        # Where prefills outnumber decodes, their time counts for more.
        slowdown = _MAX_PREFILL_SLOWDOWN * min(len(decodes) / len(prefills), 1)
        max_cost = prefill_cost(latencies[-1]) * (1 + slowdown)
        target = latencies[bisect_left(latencies, True, key=lambda one: prefill_cost(one) <= max_cost)]
        deepest_sample = end - (end - start) / 2 / _DEPTH_SAMPLES
        return best_size(target, step_seconds_at(min(longest.num_computed_tokens, deepest_sample)))
