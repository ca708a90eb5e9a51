"""Fits a model, with all that is loaded beside it, into the RAM and the GPU memory that it may have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from corral.config.load_spec import LoadSpec
from corral.core.errors import ModelError
from corral.core.model_info import Estimate
from corral.core.types import KEPT_EMBEDDINGS_BYTES
from corral.engine.config import SchedulerConfig
from corral.llama.devices import Device
from corral.llama.log_parsing import Footprint
from corral.llama.model import ModelBase, UnallocatedModel
from corral.llama.params import STEP_TOKENS, ContextSize

# MERGED: Works out how much memory a model takes with given limits, in RAM and on its GPUs.


# libllama rounds each pool up to this.
_PADDING_CELLS = 256
# Measured, for one token of the vocabulary: libllama's tables and ours, and llguidance's if the model generates.
_TOKEN_BYTES, _GRAMMAR_TOKEN_BYTES = 300, 550
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class MemoryUse:
    """What one context of a model takes, in bytes."""

    cache: float
    host_compute: float
    gpu_compute: float

    def placed(self, gpu_share: float, *, cache_on_gpu: bool) -> Estimate:
        """`gpu_share` is the share of the layers that lie on GPUs."""
        gpu_cache = self.cache * gpu_share * cache_on_gpu
        # Layers that stay on the CPU need a buffer like the GPU's.
        compute = self.host_compute + self.gpu_compute * (gpu_share < 1)
        gpu = gpu_cache + self.gpu_compute * (gpu_share > 0)
        return Estimate(cache=int(self.cache - gpu_cache), compute=int(compute), gpu=int(gpu))


class MemoryProbe:
    """A model's demand at any pool, from libllama's own layout of two."""

    def __init__(self, outline: UnallocatedModel, small: ContextSize, large: ContextSize) -> None:
        self._cells = small.cells, large.cells
        self.footprint = outline.footprint(large)
        self._small = self.footprint if small == large else outline.footprint(small)

    def demand(self, config: SchedulerConfig) -> MemoryUse:
        least, most = self._cells
        along = (config.cells - least) / max(most - least, 1)
        small, large = self._small, self.footprint
        return MemoryUse(
            _cache_bytes(large, config.cells, config.sliding_window_cells, config.sequence_ids),
            small.compute + along * (large.compute - small.compute) + large.output * config.max_outputs,
            small.gpu_compute + along * (large.gpu_compute - small.gpu_compute),
        )


def pooling_memory_use(outline: UnallocatedModel, shape: ContextSize) -> MemoryUse:
    footprint = outline.footprint(shape)
    cache = _cache_bytes(footprint, shape.cells, shape.cells, shape.sequences)
    # An encoder has no logits, though libllama's first buffer leaves room for them.
    output = footprint.output if outline.is_causal else outline.embedding_size * _FLOAT_BYTES
    return MemoryUse(cache, footprint.compute + output * shape.outputs, footprint.gpu_compute)


def weights(outline: UnallocatedModel, gpu_share: float) -> Estimate:
    vocab = outline.vocab_size * (_TOKEN_BYTES + _GRAMMAR_TOKEN_BYTES * (not outline.pools))
    on_gpu = int(outline.weights_bytes * gpu_share)
    return Estimate(weights=outline.weights_bytes - on_gpu, process=vocab, gpu=on_gpu)


def _cache_bytes(footprint: Footprint, cells: int, sliding_window_cells: int, sequences: int) -> float:
    cells, sliding_window_cells = (count + -count % _PADDING_CELLS for count in (cells, sliding_window_cells))
    return (
        cells * footprint.cell
        + sliding_window_cells * footprint.window_cell
        + sequences * footprint.recurrent
    )


# MERGED: Chooses the window, the pool and the other limits of a model that generates.


# Each output is a row of logits, 0.6 MB in a large vocabulary.
_STEP_OUTPUTS = 128
_SLOTS = 64
# A lane of a checkpointed model has its running state allocated up front.
_FEWEST_SLOTS, _CHECKPOINTED_SLOTS = 2, 16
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
    slots: int
    checkpoints: int
    ram_tier_bytes: int

    def towards(self, more: "KVSizes", share: float) -> "KVSizes":
        """Sizes that share of the way to `more`. The RAM tier is the last to grow."""
        pool, tier = min(2 * share, 1), max(2 * share - 1, 0)
        cells = _between(self.cells, more.cells, pool)
        return KVSizes(
            cells if cells == more.cells else max(cells - cells % _POOL_GRAIN, self.cells),
            _between(self.slots, more.slots, pool),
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
        slots = _CHECKPOINTED_SLOTS if outline.is_recurrent or self._window else _SLOTS
        # Laying out a pool takes memory too, so a vast one is worked out from two smaller ones.
        probes = self.pools if self.pools[1] <= _LARGEST_POOL else (_LARGEST_POOL // 2, _LARGEST_POOL)
        small, large = (context_size_of(self.config(KVSizes(cells, slots, 1, 0)), 1) for cells in probes)
        self._gauge = MemoryProbe(outline, small, large)
        footprint = self._gauge.footprint
        if not footprint.window_cell:
            self._window = 0
        self._state_bytes = footprint.recurrent + self._window * footprint.window_cell

    @property
    def least(self) -> KVSizes:
        slots, checkpoints = (_FEWEST_SLOTS, _FEWEST_CHECKPOINTS) if self._checkpointed else (_SLOTS, 1)
        return KVSizes(self.pools[0], slots, checkpoints, self._settings.cache_ram or 0)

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
        slots = _clamp(states * _RUNNING_STATE_SHARE, _FEWEST_SLOTS, _CHECKPOINTED_SLOTS)
        checkpoints = _clamp(states * _CHECKPOINT_SHARE, _FEWEST_CHECKPOINTS, 16 * slots)
        return replace(sizes, slots=slots, checkpoints=checkpoints)

    @property
    def _checkpointed(self) -> bool:
        return self._outline.is_recurrent or self._window > 0

    def config(self, sizes: KVSizes) -> SchedulerConfig:
        token_budget = min(self._settings.batch_tokens or STEP_TOKENS, sizes.cells)
        slots = min(sizes.slots, token_budget - 1)
        return SchedulerConfig(
            cells=sizes.cells,
            slots=slots,
            token_budget=token_budget,
            max_outputs=min(_STEP_OUTPUTS, token_budget),
            sliding_window=self._window,
            # As llama_kv_cache_iswa sizes it, before padding.
            sliding_window_cells=min(sizes.cells, self._window * slots + token_budget),
            recurrent=self._outline.is_recurrent,
            checkpoints=sizes.checkpoints,
            parallel=self._settings.parallel,
            cache_replies=self._settings.prompt_cache_all,
        )

    def demand(self, sizes: KVSizes) -> MemoryUse:
        return self._gauge.demand(self.config(sizes))

    def prefixes(self, sizes: KVSizes) -> Estimate:
        return Estimate(prefixes=int(sizes.ram_tier_bytes + sizes.checkpoints * self._state_bytes))

    def following(self, other: KVSizes) -> KVSizes:
        """For a draft model, whose pool must hold what the other's does."""
        return replace(self.least, cells=other.cells, slots=min(other.slots, self.wanted(2**40).slots))


def context_size_of(config: SchedulerConfig, threads: int) -> ContextSize:
    return ContextSize(config.cells, config.sequence_ids, config.token_budget, config.max_outputs, threads)


def choose_context(model: ModelBase, most: int) -> int:
    """The window of one request: the setting, or else the model's own, up to `most`."""
    own = model.own_context or most
    context = model.settings.context or min(own, most)
    return min(context, own) if model.has_position_table else context


def _between(least: int, most: int, share: float) -> int:
    return least + int((most - least) * share)


def _clamp(value: float, least: int, most: int) -> int:
    return max(least, min(int(value), most))


# A pooled text is computed in one step, whose memory grows with its length.
_LARGEST_DEFAULT_POOLED_CONTEXT, _SMALLEST_POOLED_CONTEXT = 8192, 512
_POOLED_SEQUENCES = 32
_STEPS = 256
# For the driver's own buffers, on each GPU.
_GPU_RESERVE_BYTES = 2**29


@dataclass(frozen=True)
class MemoryPlan:
    """One way to load a model."""

    estimate: Estimate
    gpu_layers: int
    config: SchedulerConfig | None = None
    """If it generates."""
    draft_limits: SchedulerConfig | None = None
    ram_tier_bytes: int = 0
    pooled: ContextSize | None = None
    """If it embeds or reranks."""


class MemoryPlanner:
    def __init__(
        self,
        loading: LoadSpec,
        outline: UnallocatedModel,
        draft: UnallocatedModel | None,
        gpus: Sequence[Device],
        process_bytes: int,
    ) -> None:
        """`process_bytes` is what the worker holds already."""
        self._outline, self._draft, self._gpus = outline, draft, gpus
        self._settings = outline.settings
        self._sizer = None if outline.pools else KVSizer(outline)
        self._draft_sizer = KVSizer(draft, self._sizer.pools) if draft and self._sizer else None
        self._pooled = {shape: pooling_memory_use(outline, shape) for shape in self._pooled_shapes()}
        self._least_pooled = next(reversed(self._pooled), None)
        self._fixed = Estimate(process=process_bytes) + _companions(loading)
        self._gpu_bytes = sum(max(gpu.free_bytes - _GPU_RESERVE_BYTES, 0) for gpu in gpus)
        self._gpu_layers = self._choose_gpu_layers()

    def _pooled_shapes(self) -> Iterator[ContextSize]:
        """Largest first."""
        outline, settings = self._outline, self._settings
        if not (outline.pools or settings.embeddings):
            return
        default = _LARGEST_DEFAULT_POOLED_CONTEXT if outline.pools else settings.batch_tokens or STEP_TOKENS
        # A window set for the chat models beside it must not stretch an encoder past its positions.
        context = min(outline.trained_context or 512, (outline.pools and settings.context) or default)
        while True:
            # libllama cuts a recurrent model's step in pieces if it has several texts, and pools only the last.
            sequences = 1 if outline.is_recurrent else min(_POOLED_SEQUENCES, context)
            yield ContextSize(context, sequences, context, context, threads=1, pools=True)
            context //= 4
            if settings.context or not outline.pools or context < _SMALLEST_POOLED_CONTEXT:
                return

    def _choose_gpu_layers(self) -> int:
        """As many as leave room for a useful pool: a layer on the GPU is worth more than a larger one."""
        most = self._outline.layers + 1 if self._gpus else 0  # The output counts as one.
        if self._settings.gpu_layers is not None or not most:
            return min(self._settings.gpu_layers or 0, most)
        sizes, pooled = self._sizer.wanted(0) if self._sizer else None, self._least_pooled
        fitting = (
            n for n in range(most, 0, -1) if self._fit(sizes, pooled, n).estimate.gpu <= self._gpu_bytes
        )
        return next(fitting, 0)

    def least(self) -> MemoryPlan:
        return self._fit(self._sizer.least if self._sizer else None, self._least_pooled, self._gpu_layers)

    def best(self, ceiling_bytes: int, budget_bytes: int) -> MemoryPlan:
        """The ceiling decides what is worth having, and the budget how much of that it gets; else the least."""
        fits = (
            fit
            for fit in self._shrinking(ceiling_bytes)
            if fit.estimate.total <= budget_bytes and fit.estimate.gpu <= self._gpu_bytes
        )
        return next(fits, None) or self.least()

    def _shrinking(self, ceiling_bytes: int) -> Iterator[MemoryPlan]:
        for pooled in self._pooled or [None]:
            if not self._sizer:
                yield self._fit(None, pooled, self._gpu_layers)
                continue
            wanted = self._sizer.wanted(max(ceiling_bytes - self.least().estimate.weights, 0))
            for step in range(_STEPS, 0, -1):
                sizes = self._sizer.least.towards(wanted, step / _STEPS)
                if self._gpus:  # The GPU may be what is short, and the RAM tier is not on it.
                    yield self._fit(
                        replace(sizes, ram_tier_bytes=wanted.ram_tier_bytes), pooled, self._gpu_layers
                    )
                yield self._fit(sizes, pooled, self._gpu_layers)

    def _fit(self, sizes: KVSizes | None, pooled: ContextSize | None, gpu_layers: int) -> MemoryPlan:
        share = gpu_layers / (self._outline.layers + 1)
        total = self._fixed + weights(self._outline, share)
        demands = [self._pooled[pooled]] if pooled else []
        fit = MemoryPlan(total, gpu_layers, pooled=pooled)
        if sizes and self._sizer:
            demands.append(self._sizer.demand(sizes))
            total += self._sizer.prefixes(sizes)
            fit = replace(fit, config=self._sizer.config(sizes), ram_tier_bytes=sizes.ram_tier_bytes)
        if sizes and self._draft and self._draft_sizer:
            sizes = self._draft_sizer.following(sizes)
            demands.append(self._draft_sizer.demand(sizes))
            total += self._draft_sizer.prefixes(sizes) + weights(self._draft, share)
            fit = replace(fit, draft_limits=self._draft_sizer.config(sizes))
        for demand in demands:
            total += demand.placed(share, cache_on_gpu=not self._settings.low_vram)
        if any(gpu.uses_ram for gpu in self._gpus):
            total += Estimate(weights=total.gpu)
        return replace(fit, estimate=total)


def _companions(loading: LoadSpec) -> Estimate:
    """The adapters and the projector, by the sizes of their files."""
    estimate = Estimate(weights=sum(_size(path, "adapter") for path, _ in loading.settings.adapters))
    if loading.mmproj:
        size = _size(loading.mmproj, "projector")
        # mtmd tells the size of its buffer only to C++, so half the weights stands for it.
        estimate += Estimate(weights=size, compute=size // 2, prefixes=KEPT_EMBEDDINGS_BYTES)
    return estimate


def _size(path: Path, role: str) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise ModelError(f"The {role} {path} cannot be read: {error.strerror}.") from None
