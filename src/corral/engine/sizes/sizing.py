"""Chooses the window, the pool and the other limits of a model that generates."""

from dataclasses import dataclass, replace

from corral.core.model_info import Estimate
from corral.engine.config import SchedulerConfig
from corral.engine.sizes.memory import MemoryProbe, MemoryUse
from corral.llama.outline import UnallocatedModel
from corral.llama.shape import STEP_TOKENS, ContextSize
from corral.llama.structure import ModelBase

# Each output is a row of logits, 0.6 MB in a large vocabulary.
_STEP_OUTPUTS = 128
_LANES = 64
# A lane of a checkpointed model has its running state allocated up front.
_FEWEST_LANES, _CHECKPOINTED_LANES = 2, 16
# A tool loop needs its anchor, the turn before, and two of this turn.
_FEWEST_CHECKPOINTS = 4
# Shares of the memory that is free once the weights are loaded.
_POOL_SHARE, _RUNNING_STATE_SHARE, _CHECKPOINT_SHARE = 0.25, 0.1, 0.1
_RAM_TIER_SHARE, _LARGEST_RAM_TIER_BYTES = 0.1, 2**30
# A pool up to the useful size is worth any share of the memory.
_SMALLEST_POOL, _USEFUL_POOL, _LARGEST_POOL = 2048, 8192, 131072
_POOL_GRAIN = 256


@dataclass(frozen=True)
class KVSizes:
    """All that is left to choose, of what takes memory."""

    cells: int
    lanes: int
    checkpoints: int
    ram_tier_bytes: int

    def towards(self, more: "KVSizes", share: float) -> "KVSizes":
        """Sizes that share of the way to `more`. The RAM tier is the last to grow."""
        pool, tier = min(2 * share, 1), max(2 * share - 1, 0)
        cells = _between(self.cells, more.cells, pool)
        return KVSizes(
            cells if cells == more.cells else max(cells - cells % _POOL_GRAIN, self.cells),
            _between(self.lanes, more.lanes, pool),
            _between(self.checkpoints, more.checkpoints, pool),
            _between(self.ram_tier_bytes, more.ram_tier_bytes, tier),
        )


class KVSizer:
    def __init__(self, outline: UnallocatedModel, pools: tuple[int, int] | None = None) -> None:
        """`pools`: the smallest and the largest that will be asked about, if another model decides that."""
        self._outline = outline
        self._settings = settings = outline.settings
        window = settings.context or outline.own_context or _LARGEST_POOL
        largest = max(min(2 * window, _LARGEST_POOL), _USEFUL_POOL, settings.context or 0)
        given = settings.kv_tokens
        self.pools = pools or (given or settings.context or _SMALLEST_POOL, given or largest)
        self._window = outline.sliding_window
        lanes = _CHECKPOINTED_LANES if outline.is_recurrent or self._window else _LANES
        # Laying out a pool takes memory too, so a vast one is worked out from two smaller ones.
        probes = self.pools if self.pools[1] <= _LARGEST_POOL else (_LARGEST_POOL // 2, _LARGEST_POOL)
        small, large = (context_size_of(self.limits(KVSizes(cells, lanes, 1, 0)), 1) for cells in probes)
        self._gauge = MemoryProbe(outline, small, large)
        footprint = self._gauge.footprint
        if not footprint.window_cell:
            self._window = 0
        self._state_bytes = footprint.recurrent + self._window * footprint.window_cell

    @property
    def least(self) -> KVSizes:
        lanes, checkpoints = (_FEWEST_LANES, _FEWEST_CHECKPOINTS) if self._checkpointed else (_LANES, 1)
        return KVSizes(self.pools[0], lanes, checkpoints, self._settings.cache_ram or 0)

    def wanted(self, free_bytes: int) -> KVSizes:
        """`free_bytes` is what the weights leave."""
        smallest, largest = self.pools
        affordable = free_bytes * _POOL_SHARE / max(self._gauge.footprint.cell, 1)
        useful = min(self._settings.context or self._outline.own_context or _USEFUL_POOL, _USEFUL_POOL)
        cells = _clamp(max(affordable, useful, _SMALLEST_POOL), smallest, largest)
        sizes = replace(self.least, cells=cells)
        if self._settings.cache_ram is None:
            sizes = replace(
                sizes, ram_tier_bytes=_clamp(free_bytes * _RAM_TIER_SHARE, 0, _LARGEST_RAM_TIER_BYTES)
            )
        if not self._checkpointed:
            return sizes
        states = free_bytes / max(self._state_bytes, 1)
        lanes = _clamp(states * _RUNNING_STATE_SHARE, _FEWEST_LANES, _CHECKPOINTED_LANES)
        checkpoints = _clamp(states * _CHECKPOINT_SHARE, _FEWEST_CHECKPOINTS, 16 * lanes)
        return replace(sizes, lanes=lanes, checkpoints=checkpoints)

    @property
    def _checkpointed(self) -> bool:
        return self._outline.is_recurrent or self._window > 0

    def limits(self, sizes: KVSizes) -> SchedulerConfig:
        step_tokens = min(self._settings.batch_tokens or STEP_TOKENS, sizes.cells)
        lanes = min(sizes.lanes, step_tokens - 1)
        return SchedulerConfig(
            cells=sizes.cells,
            lanes=lanes,
            step_tokens=step_tokens,
            step_outputs=min(_STEP_OUTPUTS, step_tokens),
            window=self._window,
            # As llama_kv_cache_iswa sizes it, before padding.
            window_cells=min(sizes.cells, self._window * lanes + step_tokens),
            recurrent=self._outline.is_recurrent,
            checkpoints=sizes.checkpoints,
            parallel=self._settings.parallel,
            cache_replies=self._settings.prompt_cache_all,
        )

    def demand(self, sizes: KVSizes) -> MemoryUse:
        return self._gauge.demand(self.limits(sizes))

    def prefixes(self, sizes: KVSizes) -> Estimate:
        return Estimate(prefixes=int(sizes.ram_tier_bytes + sizes.checkpoints * self._state_bytes))

    def following(self, other: KVSizes) -> KVSizes:
        """For a draft model, whose pool must hold what the other's does."""
        return replace(self.least, cells=other.cells, lanes=min(other.lanes, self.wanted(2**40).lanes))


def context_size_of(limits: SchedulerConfig, threads: int) -> ContextSize:
    return ContextSize(limits.cells, limits.sequence_ids, limits.step_tokens, limits.step_outputs, threads)


def choose_context(model: ModelBase, most: int) -> int:
    """The window of one request: the setting, or else the model's own, up to `most`."""
    own = model.own_context or most
    context = model.settings.context or min(own, most)
    return min(context, own) if model.has_position_table else context


def _between(least: int, most: int, share: float) -> int:
    return least + int((most - least) * share)


def _clamp(value: float, least: int, most: int) -> int:
    return max(least, min(int(value), most))
