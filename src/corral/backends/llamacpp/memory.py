"""Fits a model, with its draft model, adapters and projector, into the RAM and GPU memory that it may have.

`MemoryPlanner` tries sizes from the wanted ones down to the least, and returns the first `MemoryPlan` that fits.
For a model that generates, `KVSizer` says what those sizes are, and `MemoryProbe` asks libllama what they cost.
"""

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
from corral.llama.params import ContextSize

# The default size of the KV cache, in cells. Up to the useful size it is worth any share of the memory.
_MIN_CELLS, _USEFUL_CELLS, _MAX_CELLS = 2048, 8192, 131072
# libllama rounds each KV cache up to a multiple of this.
_PADDING_CELLS = 256
# Each output is a row of logits, which is 0.6 MB with a large vocabulary.
_MAX_OUTPUTS = 128
_SLOTS = 64
# A checkpointed model gets fewer slots, since each one's running state is allocated up front.
_MIN_CHECKPOINTED_SLOTS, _MAX_CHECKPOINTED_SLOTS = 2, 16
# A tool loop needs checkpoints at the last user message, at the previous turn, and twice in this turn.
_MIN_CHECKPOINTS = 4
_MAX_CHECKPOINTS_PER_SLOT = 16
# These are shares of the memory that is free once the weights are loaded.
_KV_CACHE_SHARE, _RUNNING_STATE_SHARE, _CHECKPOINT_SHARE, _OFFLOAD_SHARE = 0.25, 0.1, 0.1, 0.1
_MAX_OFFLOAD_BYTES = 2**30
# The planner tries this many sizes between the wanted and the least.
_SEARCH_STEPS = 256

# A text to embed or rerank is computed in one step, whose memory grows with the text's length.
_MIN_POOLING_CONTEXT, _MAX_DEFAULT_POOLING_CONTEXT = 512, 8192
_POOLING_SEQUENCES = 32

# Measured, for each token of the vocabulary: libllama's tables and ours, and llguidance's if the model generates.
_TOKEN_BYTES, _GRAMMAR_TOKEN_BYTES = 300, 550
_FLOAT_BYTES = 4
# This much of each GPU's memory is left for the driver's own buffers.
_GPU_RESERVE_BYTES = 2**29


@dataclass(frozen=True)
class MemoryPlan:
    """One way to load a model: the sizes of its contexts, and the memory that it would then take."""

    estimate: Estimate
    gpu_layers: int
    context_length: int
    """The most tokens of one request."""
    cells: int
    """The size of the KV cache, or of the pooling context if the model does not generate."""
    config: SchedulerConfig | None = None
    """The scheduler's limits, if the model generates."""
    draft_config: SchedulerConfig | None = None
    """The limits of the draft model, if there is one."""
    offload_bytes: int = 0
    """The RAM for KV offloading."""
    pooling: ContextSize | None = None
    """The size of the context for pooling, if the model embeds or reranks."""


@dataclass(frozen=True)
class KVSizes:
    """The sizes that can be traded for memory in a model that generates."""

    cells: int
    slots: int
    checkpoints: int
    offload_bytes: int

    def toward(self, larger: "KVSizes", share: float) -> "KVSizes":
        """Return the sizes that lie `share` of the way to `larger`.

        The RAM for offloading grows over the second half of the way, and all the rest over the first.
        """
        cache_share, offload_share = min(2 * share, 1), max(2 * share - 1, 0)
        cells = _between(self.cells, larger.cells, cache_share)
        return KVSizes(
            cells=cells if cells == larger.cells else max(cells - cells % _PADDING_CELLS, self.cells),
            slots=_between(self.slots, larger.slots, cache_share),
            checkpoints=_between(self.checkpoints, larger.checkpoints, cache_share),
            offload_bytes=_between(self.offload_bytes, larger.offload_bytes, offload_share),
        )


@dataclass(frozen=True)
class MemoryUse:
    """The memory that one context takes, in bytes, if every layer is on the GPUs."""

    cache: float
    host_compute: float
    gpu_compute: float

    def placed(self, gpu_share: float, *, cache_on_gpu: bool) -> Estimate:
        """Divide the memory between RAM and GPUs, given the share of the layers that are on GPUs."""
        gpu_cache = self.cache * gpu_share if cache_on_gpu else 0
        # Layers that stay on the CPU need a buffer like the GPU's.
        compute = self.host_compute + (self.gpu_compute if gpu_share < 1 else 0)
        gpu = gpu_cache + (self.gpu_compute if gpu_share > 0 else 0)
        return Estimate(cache=int(self.cache - gpu_cache), compute=int(compute), gpu=int(gpu))


class MemoryPlanner:
    """Chooses the GPU layers and the sizes of a model's contexts, without loading its weights."""

    def __init__(
        self,
        spec: LoadSpec,
        model: UnallocatedModel,
        draft: UnallocatedModel | None,
        gpus: Sequence[Device],
        process_bytes: int,
    ) -> None:
        """`process_bytes` is the RAM that the worker holds already."""
        self._model, self._draft, self._gpus = model, draft, gpus
        self._settings = model.settings
        self._sizer = None if model.is_pooling else KVSizer(model)
        self._draft_sizer = KVSizer(draft, self._sizer.cell_range) if draft and self._sizer else None
        self._pooling_uses = {size: _pooling_memory_use(model, size) for size in self._pooling_sizes()}
        self._least_pooling = next(reversed(self._pooling_uses), None)
        self._fixed = Estimate(process=process_bytes) + _adapters_and_projector(spec)
        self._gpu_bytes = sum(max(gpu.free_bytes - _GPU_RESERVE_BYTES, 0) for gpu in gpus)
        self._gpu_layers = self._choose_gpu_layers()

    def least(self) -> MemoryPlan:
        """Return the smallest plan that the settings allow."""
        return self._plan(self._sizer.least if self._sizer else None, self._least_pooling, self._gpu_layers)

    def best(self, ceiling_bytes: int, budget_bytes: int) -> MemoryPlan:
        """Return the largest plan that fits the budget and the GPUs, or else the least.

        The ceiling, which is the RAM with no other model loaded, decides which sizes are worth having.
        """
        fitting = (
            plan
            for plan in self._candidates(ceiling_bytes)
            if plan.estimate.total <= budget_bytes and plan.estimate.gpu <= self._gpu_bytes
        )
        return next(fitting, None) or self.least()

    def _pooling_sizes(self) -> Iterator[ContextSize]:
        """Yield the sizes that the pooling context may have, largest first; none if the model needs none."""
        model, settings = self._model, self._settings
        if model.is_pooling:
            wanted = settings.context or _MAX_DEFAULT_POOLING_CONTEXT
        elif settings.embeddings:
            wanted = model.token_budget
        else:
            return
        # A context length that is set for the chat models beside it must not stretch an encoder past its positions.
        tokens = min(model.trained_context or 512, wanted)
        while True:
            # libllama splits a recurrent model's batch if it has several texts, and pools only the last part.
            sequences = 1 if model.is_recurrent else min(_POOLING_SEQUENCES, tokens)
            yield ContextSize(
                tokens, sequences, batch_tokens=tokens, outputs=tokens, threads=1, embeddings=True
            )
            tokens //= 4
            if settings.context or not model.is_pooling or tokens < _MIN_POOLING_CONTEXT:
                return

    def _choose_gpu_layers(self) -> int:
        """Return the setting, or else as many layers as leave room for a KV cache of useful size.

        A layer on the GPU is worth more than a larger KV cache.
        """
        most = self._model.layers + 1 if self._gpus else 0  # The output layer counts as one.
        if self._settings.gpu_layers is not None or not most:
            return min(self._settings.gpu_layers or 0, most)
        sizes = self._sizer.wanted(0) if self._sizer else None
        for layers in range(most, 0, -1):
            if self._plan(sizes, self._least_pooling, layers).estimate.gpu <= self._gpu_bytes:
                return layers
        return 0

    def _candidates(self, ceiling_bytes: int) -> Iterator[MemoryPlan]:
        """Yield plans in order of preference, from the wanted sizes down to the least."""
        for pooling in self._pooling_uses or [None]:
            if not self._sizer:
                yield self._plan(None, pooling, self._gpu_layers)
                continue
            wanted = self._sizer.wanted(max(ceiling_bytes - self.least().estimate.weights, 0))
            for step in range(_SEARCH_STEPS, 0, -1):
                sizes = self._sizer.least.toward(wanted, step / _SEARCH_STEPS)
                if self._gpus:  # It may be the GPU's memory that is short, and offloading takes none of that.
                    full_offload = replace(sizes, offload_bytes=wanted.offload_bytes)
                    yield self._plan(full_offload, pooling, self._gpu_layers)
                yield self._plan(sizes, pooling, self._gpu_layers)

    def _plan(self, sizes: KVSizes | None, pooling: ContextSize | None, gpu_layers: int) -> MemoryPlan:
        """Add up the memory that these sizes take. `sizes` is None if the model does not generate."""
        gpu_share = gpu_layers / (self._model.layers + 1)
        total = self._fixed + _weights_and_vocab(self._model, gpu_share)
        uses = [self._pooling_uses[pooling]] if pooling else []
        config = draft_config = None
        if sizes and self._sizer:
            config = self._sizer.config(sizes)
            cells, context_length = config.cells, choose_context_length(self._model, limit=config.cells)
            uses.append(self._sizer.probe.memory_use(config))
            total += self._sizer.prefixes(sizes)
        else:
            assert pooling
            cells = context_length = pooling.cells
        if sizes and self._draft and self._draft_sizer:
            draft_sizes = self._draft_sizer.for_draft(sizes)
            draft_config = self._draft_sizer.config(draft_sizes)
            uses.append(self._draft_sizer.probe.memory_use(draft_config))
            total += self._draft_sizer.prefixes(draft_sizes) + _weights_and_vocab(self._draft, gpu_share)
        for use in uses:
            total += use.placed(gpu_share, cache_on_gpu=not self._settings.low_vram)
        if any(gpu.uses_ram for gpu in self._gpus):
            total += Estimate(weights=total.gpu)
        return MemoryPlan(
            total,
            gpu_layers,
            context_length=context_length,
            cells=cells,
            config=config,
            draft_config=draft_config,
            offload_bytes=sizes.offload_bytes if sizes else 0,
            pooling=pooling,
        )


class KVSizer:
    """Gives the least and the wanted `KVSizes` of a model that generates, and the scheduler's limits for each."""

    def __init__(self, model: UnallocatedModel, cell_range: tuple[int, int] | None = None) -> None:
        """A draft model is given the `cell_range` of the model that it drafts for."""
        self._model, self._settings = model, model.settings
        self.cell_range = cell_range or self._default_cell_range()
        """The smallest and the largest KV cache that may be chosen."""
        self._sliding_window = model.sliding_window
        self.probe = self._make_probe()
        footprint = self.probe.footprint
        if not footprint.window_cell:  # The file names a sliding window, but libllama keeps no cache for one.
            self._sliding_window = 0
        self._running_state_bytes = footprint.recurrent + self._sliding_window * footprint.window_cell

    def _default_cell_range(self) -> tuple[int, int]:
        settings = self._settings
        if settings.kv_tokens:
            return settings.kv_tokens, settings.kv_tokens
        context_length = settings.context or self._model.native_context or _MAX_CELLS
        largest = max(min(2 * context_length, _MAX_CELLS), _USEFUL_CELLS, settings.context or 0)
        return settings.context or _MIN_CELLS, largest

    def _make_probe(self) -> "MemoryProbe":
        slots = _MAX_CHECKPOINTED_SLOTS if self._checkpointed else _SLOTS
        # Laying out a KV cache takes memory too, so a vast one is extrapolated from two smaller ones.
        probed = self.cell_range if self.cell_range[1] <= _MAX_CELLS else (_MAX_CELLS // 2, _MAX_CELLS)
        configs = (self.config(KVSizes(cells, slots, checkpoints=1, offload_bytes=0)) for cells in probed)
        small, large = (context_size_of(config, threads=1) for config in configs)
        return MemoryProbe(self._model, small, large)

    @property
    def _checkpointed(self) -> bool:
        """Whether the model needs checkpoints, as `SchedulerConfig.checkpointed` will say of its configs."""
        return self._model.is_recurrent or self._sliding_window > 0

    @property
    def least(self) -> KVSizes:
        """The smallest sizes that the settings allow."""
        slots, checkpoints = (
            (_MIN_CHECKPOINTED_SLOTS, _MIN_CHECKPOINTS) if self._checkpointed else (_SLOTS, 1)
        )
        return KVSizes(self.cell_range[0], slots, checkpoints, offload_bytes=self._settings.cache_ram or 0)

    def wanted(self, free_bytes: int) -> KVSizes:
        """Return the sizes that are worth having, if the weights leave this much RAM free."""
        affordable = free_bytes * _KV_CACHE_SHARE / max(self.probe.footprint.cell, 1)
        useful = min(self._settings.context or self._model.native_context or _USEFUL_CELLS, _USEFUL_CELLS)
        sizes = replace(self.least, cells=_clamp(max(affordable, useful, _MIN_CELLS), *self.cell_range))
        if self._settings.cache_ram is None:
            sizes = replace(sizes, offload_bytes=_clamp(free_bytes * _OFFLOAD_SHARE, 0, _MAX_OFFLOAD_BYTES))
        if not self._checkpointed:
            return sizes
        states = free_bytes / max(self._running_state_bytes, 1)
        slots = _clamp(states * _RUNNING_STATE_SHARE, _MIN_CHECKPOINTED_SLOTS, _MAX_CHECKPOINTED_SLOTS)
        checkpoints = _clamp(states * _CHECKPOINT_SHARE, _MIN_CHECKPOINTS, _MAX_CHECKPOINTS_PER_SLOT * slots)
        return replace(sizes, slots=slots, checkpoints=checkpoints)

    def for_draft(self, target: KVSizes) -> KVSizes:
        """Return the sizes of this model as a draft model, whose KV cache must hold what the target's does."""
        most_slots = self.wanted(free_bytes=2**40).slots
        return replace(self.least, cells=target.cells, slots=min(target.slots, most_slots))

    def config(self, sizes: KVSizes) -> SchedulerConfig:
        """Return the scheduler's limits at these sizes."""
        token_budget = min(self._model.token_budget, sizes.cells)
        slots = min(sizes.slots, token_budget - 1)
        return SchedulerConfig(
            cells=sizes.cells,
            slots=slots,
            token_budget=token_budget,
            max_outputs=min(_MAX_OUTPUTS, token_budget),
            sliding_window=self._sliding_window,
            # This is how llama_kv_cache_iswa sizes it, before padding.
            sliding_window_cells=min(sizes.cells, self._sliding_window * slots + token_budget),
            recurrent=self._model.is_recurrent,
            checkpoints=sizes.checkpoints,
            parallel=self._settings.parallel,
            cache_replies=self._settings.prompt_cache_all,
        )

    def prefixes(self, sizes: KVSizes) -> Estimate:
        """Return the RAM that offloaded prefixes and checkpoints may grow to."""
        return Estimate(prefixes=int(sizes.offload_bytes + sizes.checkpoints * self._running_state_bytes))


class MemoryProbe:
    """Estimates a context's memory for any size of KV cache, from libllama's own layout at two sizes."""

    def __init__(self, model: UnallocatedModel, small: ContextSize, large: ContextSize) -> None:
        self._cells = small.cells, large.cells
        self.footprint = model.footprint(large)
        self._small = self.footprint if small == large else model.footprint(small)

    def memory_use(self, config: SchedulerConfig) -> MemoryUse:
        """Estimate the context for these limits. The compute buffers are taken as linear in the cells."""
        least, most = self._cells
        along = (config.cells - least) / max(most - least, 1)
        small, large = self._small, self.footprint
        host_compute = small.host_compute + along * (large.host_compute - small.host_compute)
        return MemoryUse(
            cache=_cache_bytes(large, config.cells, config.sliding_window_cells, config.sequence_ids),
            host_compute=host_compute + large.output * config.max_outputs,
            gpu_compute=small.gpu_compute + along * (large.gpu_compute - small.gpu_compute),
        )


def context_size_of(config: SchedulerConfig, threads: int) -> ContextSize:
    """Return the size of the libllama context that a scheduler with these limits needs."""
    return ContextSize(
        cells=config.cells,
        sequences=config.sequence_ids,
        batch_tokens=config.token_budget,
        outputs=config.max_outputs,
        threads=threads,
    )


def choose_context_length(model: ModelBase, limit: int) -> int:
    """Return the context length of one request: the setting, or else the model's own up to `limit`."""
    native = model.native_context or limit
    context_length = model.settings.context or min(native, limit)
    return min(context_length, native) if model.has_position_table else context_length


def _pooling_memory_use(model: UnallocatedModel, size: ContextSize) -> MemoryUse:
    footprint = model.footprint(size)
    cache = _cache_bytes(footprint, size.cells, size.cells, size.sequences)
    # An encoder has no logits, though libllama's first output buffer leaves room for them.
    output = footprint.output if model.is_causal else model.embedding_size * _FLOAT_BYTES
    return MemoryUse(cache, footprint.host_compute + output * size.outputs, footprint.gpu_compute)


def _cache_bytes(footprint: Footprint, cells: int, sliding_window_cells: int, sequences: int) -> float:
    """Return the size of the KV cache, the sliding-window cache and the recurrent state together."""
    cells, sliding_window_cells = (count + -count % _PADDING_CELLS for count in (cells, sliding_window_cells))
    return (
        cells * footprint.cell
        + sliding_window_cells * footprint.window_cell
        + sequences * footprint.recurrent
    )


def _weights_and_vocab(model: UnallocatedModel, gpu_share: float) -> Estimate:
    token_bytes = _TOKEN_BYTES if model.is_pooling else _TOKEN_BYTES + _GRAMMAR_TOKEN_BYTES
    on_gpu = int(model.weights_bytes * gpu_share)
    return Estimate(weights=model.weights_bytes - on_gpu, process=model.vocab_size * token_bytes, gpu=on_gpu)


def _adapters_and_projector(spec: LoadSpec) -> Estimate:
    """Estimate the LoRA adapters and the vision projector from the sizes of their files."""
    estimate = Estimate(weights=sum(_file_size(path, "adapter") for path, _ in spec.settings.adapters))
    if spec.mmproj:
        size = _file_size(spec.mmproj, "projector")
        # mtmd tells the size of its compute buffer only to C++, so half the weights stands in for it.
        estimate += Estimate(weights=size, compute=size // 2, prefixes=KEPT_EMBEDDINGS_BYTES)
    return estimate


def _file_size(path: Path, role: str) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise ModelError(f"The {role} {path} cannot be read: {error.strerror}.") from None


def _between(least: int, most: int, share: float) -> int:
    return least + int((most - least) * share)


def _clamp(value: float, least: int, most: int) -> int:
    return max(least, min(int(value), most))
