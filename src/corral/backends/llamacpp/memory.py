"""Fits a model, with its draft model, adapters and projector, into the RAM and GPU memory that it may have.

`MemoryPlanner.plan` decides in this order, and libllama measures each candidate without allocating it:

1. The floor: the context that the model would have with no GPU, up to 32,768 tokens.
2. The placement: the first of `placement.candidates` at which the GPUs hold the floor.
3. The sizes: each cache grows into a share of what is left on the devices that hold it, as far as the budget allows.
4. The MTP head: it may take from what the caches grew by, but it displaces no weights and never cuts into the floor.

The *least* sizes are the smallest that the settings allow, and the *wanted* ones those that the spare memory affords.
The *ceiling* is the RAM that the model could have with no other model loaded, and the *budget* what it may take now.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from corral.backends.llamacpp import placement as placements
from corral.backends.llamacpp.kv_sizes import KVSizer, KVSizes, choose_context_length, context_size_of
from corral.config.load_spec import LoadSpec
from corral.core.errors import ModelError
from corral.core.model_info import Estimate, GpuMemory
from corral.core.types import KEPT_EMBEDDINGS_BYTES
from corral.engine.config import SchedulerConfig
from corral.llama.devices import Device
from corral.llama.memory_breakdown import MemoryUse, PerDevice
from corral.llama.model import UnallocatedModel
from corral.llama.mtp_head import UnallocatedHead
from corral.llama.params import ContextSize, Placement

_FLOOR_CONTEXT = 32768
# The shares of a device's spare memory for the KV cache and for the slots' running states. RAM is needed for much else.
_RAM_CELL_SHARE, _GPU_CELL_SHARE, _SLOT_SHARE = 0.25, 0.75, 0.1
# The planner chooses among this many sizes between the least and the wanted.
_SEARCH_STEPS = 256
_NO_ROOM_FOR_HEAD = "No memory is left for it. To make room, lower context or gpu_layers, or raise n_cpu_moe."

# A text to embed or rerank is computed in one step, whose memory grows with the text's length.
_MIN_POOLING_CONTEXT, _MAX_DEFAULT_POOLING_CONTEXT = 512, 8192
_POOLING_SEQUENCES = 32

# Measured, for each token of the vocabulary: libllama's tables and ours, and llguidance's if the model generates.
_TOKEN_BYTES, _GRAMMAR_TOKEN_BYTES = 300, 550


@dataclass(frozen=True)
class Budget:
    """The memory that a model may take."""

    ram_bytes: int
    gpu_bytes: Mapping[str, int]
    """The bytes on each GPU, by its id."""


@dataclass(frozen=True)
class MemoryPlan:
    """One way to load a model: where its weights lie, the sizes of its contexts, and the memory that all this takes."""

    placement: Placement
    estimate: Estimate
    gpu_memory: tuple[GpuMemory, ...]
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
    sizes: KVSizes | None = None
    """The sizes of the caches, if the model generates."""
    has_mtp_head: bool = False
    why_no_mtp_head: str | None = None
    """The reason, if the planner had to leave the model's MTP head out."""

    def fits_gpus(self, budget: Budget) -> bool:
        return all(gpu.total <= budget.gpu_bytes[gpu.id] for gpu in self.gpu_memory)

    def fits(self, budget: Budget) -> bool:
        return self.estimate.total <= budget.ram_bytes and self.fits_gpus(budget)


class MemoryPlanner:
    """Chooses where a model's weights lie and the sizes of its contexts, without loading the weights."""

    def __init__(
        self,
        spec: LoadSpec,
        model: UnallocatedModel,
        draft: UnallocatedModel | None,
        head: UnallocatedHead | None,
        gpus: Sequence[Device],
        ceiling_bytes: int,
        process_bytes: int,
    ) -> None:
        """`ceiling_bytes` is the RAM with no other model loaded, and `process_bytes` what the worker holds already."""
        self._spec, self._model, self._draft, self._gpus = spec, model, draft, tuple(gpus)
        self._settings, self._ceiling_bytes, self._process_bytes = (
            model.settings,
            ceiling_bytes,
            process_bytes,
        )
        self._head = head
        self._sizer = None if model.is_pooling else KVSizer(model)
        self._draft_sizer = KVSizer(draft, self._sizer.cell_range) if draft and self._sizer else None
        self._placed = cache(UnallocatedModel.placed)
        self._pooling_sizes: list[ContextSize | None] = [*self._list_pooling_sizes()] or [None]
        self._floor: KVSizes | None = None
        self._floor_pooling = self._pooling_sizes[0]
        if gpus:
            without_gpus = self._grow(Placement(), Budget(ceiling_bytes, {}))
            if self._sizer:
                self._floor = self._sizer.useful(min(without_gpus.context_length, _FLOOR_CONTEXT))
            self._floor_pooling = without_gpus.pooling

    def plan(self, budget: Budget, *, with_head: bool = True) -> MemoryPlan:
        """Return the best plan that fits the budget. If the RAM is too little for any, return the least.

        Unless `with_head` is off, the plan has the model's MTP head if that fits too.
        """
        options = placements.gpu_sets(self._gpus, budget.gpu_bytes, self._settings)
        fitted = [self._place(gpus, budget) for gpus in options]
        placement = max(fitted, key=lambda one: (self._holds_floor(one, budget), placements.rank(one)))
        if not (self._head and with_head):
            return self._grow(placement, budget)
        try:
            return self._add_head(self._grow(placement, budget, with_head=True), self._head, budget)
        except ModelError as error:  # The slots then get the memory that was meant for the head's rollback.
            return replace(self._grow(placement, budget), why_no_mtp_head=str(error))

    def _add_head(self, plan: MemoryPlan, head: UnallocatedHead, budget: Budget) -> MemoryPlan:
        """Add an MTP head to a plan, with smaller caches if need be. Raise `ModelError` if that fails."""
        assert self._sizer and plan.sizes
        measure = partial(self._measure, plan.placement, pooling=plan.pooling, head=head)
        floor = self._sizer.useful(min(plan.context_length, _FLOOR_CONTEXT))
        floor = replace(floor, cells=min(floor.cells, plan.cells), slots=min(floor.slots, plan.sizes.slots))
        with_head = measure(_largest(floor, plan.sizes, lambda sizes: measure(sizes).fits(budget)))
        if not with_head.fits(budget):
            raise ModelError(_NO_ROOM_FOR_HEAD)
        return with_head

    def _place(self, gpus: tuple[Device, ...], budget: Budget) -> Placement:
        """Return the best placement on these GPUs that holds the floor, or else the one that takes least of them."""
        candidates = placements.candidates(self._model, gpus, budget.gpu_bytes)
        holds_floor = partial(self._holds_floor, budget=budget)
        if len(candidates) == 1 or holds_floor(candidates[0]):
            return candidates[0]
        return candidates[bisect_left(candidates, True, 1, len(candidates) - 1, key=holds_floor)]

    def _holds_floor(self, placement: Placement, budget: Budget) -> bool:
        return not placement.gpus or self._measure(placement, self._floor, self._floor_pooling).fits_gpus(
            budget
        )

    def gpu_extremes(self, gpu_bytes: Mapping[str, int]) -> tuple[MemoryPlan, MemoryPlan]:
        """Return the plan that takes the least of the GPUs, and the one that has all on them but is no larger."""
        candidates = placements.candidates(self._model, self._gpus, gpu_bytes)
        return (
            self._measure(
                candidates[-1], self._sizer.least if self._sizer else None, self._pooling_sizes[-1]
            ),
            self._measure(candidates[0], self._floor, self._floor_pooling),
        )

    def _list_pooling_sizes(self) -> Iterator[ContextSize]:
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
            alone = model.is_recurrent or model.needs_single_sequence
            sequences = 1 if alone else min(_POOLING_SEQUENCES, tokens)
            yield ContextSize(
                tokens, sequences, batch_tokens=tokens, outputs=tokens, threads=1, embeddings=True
            )
            tokens //= 4
            if settings.context or not model.is_pooling or tokens < _MIN_POOLING_CONTEXT:
                return

    def _grow(self, placement: Placement, budget: Budget, *, with_head: bool = False) -> MemoryPlan:
        """Return the plan with the largest sizes that are worth having and that fit, or else with the least."""
        if not self._sizer:
            plans = (self._measure(placement, None, pooling) for pooling in self._pooling_sizes)
            fitting = next((plan for plan in plans if plan.fits(budget)), None)
            return fitting or self._measure(placement, None, self._pooling_sizes[-1])
        measure = partial(self._measure, placement, pooling=self._pooling_sizes[0])
        least = self._sizer.least
        floor = (
            self._floor
            if self._floor and placement.gpus
            else replace(self._sizer.useful(), slots=least.slots)
        )
        wanted = self._wanted(floor, measure(floor), budget, with_head=with_head)
        # First the GPUs limit the cells and slots. Then the RAM limits those again, and the room for prefixes.
        if measure(floor).fits_gpus(budget):
            on_gpus = _largest(floor, wanted, lambda sizes: measure(sizes).fits_gpus(budget))
        else:  # The settings leave no placement that holds the floor.
            floor = on_gpus = _largest(least, floor, lambda sizes: measure(sizes).fits_gpus(budget))
        if not self._use(placement, floor).cache[0] and not any(gpu.uses_ram for gpu in placement.gpus):
            least = floor  # A smaller KV cache would save no RAM.
        wanted = replace(on_gpus, checkpoints=wanted.checkpoints, offload_bytes=wanted.offload_bytes)
        return measure(_largest(least, wanted, lambda sizes: measure(sizes).fits(budget)))

    def _wanted(self, floor: KVSizes, plan: MemoryPlan, budget: Budget, *, with_head: bool) -> KVSizes:
        """Return the sizes that the spare memory affords. The device with the least to spare for its part decides."""
        assert self._sizer
        placement = plan.placement
        ram_bytes = max(self._ceiling_bytes - plan.estimate.weights, 0)
        spare, cell_shares = [float(ram_bytes)], [_RAM_CELL_SHARE]
        for gpu, memory in zip(placement.gpus, plan.gpu_memory, strict=True):
            gpu_bytes = budget.gpu_bytes[gpu.id] - memory.weights - memory.compute
            spare.append(min(gpu_bytes, ram_bytes) if gpu.uses_ram else gpu_bytes)
            cell_shares.append(_RAM_CELL_SHARE if gpu.uses_ram else _GPU_CELL_SHARE)
        held = self._use(placement, floor).cache
        whole_cache = np.array(spare)[held > 0] * held.sum() / held[held > 0]
        return self._sizer.wanted(
            floor,
            placement,
            cell_bytes=min(whole_cache * np.array(cell_shares)[held > 0], default=0),
            slot_bytes=min(whole_cache, default=0) * _SLOT_SHARE,
            ram_bytes=ram_bytes,
            with_head=with_head,
        )

    def _use(self, placement: Placement, sizes: KVSizes) -> MemoryUse:
        """Measure the model's weights and the context in which it generates."""
        assert self._sizer
        size = context_size_of(self._sizer.config(sizes, placement), threads=1)
        return self._placed(self._model, placement).memory_use(size)

    def _measure(
        self,
        placement: Placement,
        sizes: KVSizes | None,
        pooling: ContextSize | None,
        head: UnallocatedHead | None = None,
    ) -> MemoryPlan:
        """Add up the memory that these choices take. `sizes` is None if the model does not generate."""
        use, config, draft_config = self._adapters_and_projector(placement), None, None
        prefixes = KEPT_EMBEDDINGS_BYTES if self._spec.mmproj else 0
        process = self._process_bytes + _vocab_bytes(self._model)
        if pooling:
            pooling_use = self._placed(self._model, placement).memory_use(pooling)
            # A model that also generates has its weights only once.
            use += replace(pooling_use, weights=np.zeros_like(use.weights)) if sizes else pooling_use
            cells = context_length = pooling.cells
        if sizes and self._sizer:
            config = self._sizer.config(sizes, placement)
            cells, context_length = config.cells, choose_context_length(self._model, limit=config.cells)
            use += self._use(placement, sizes)
            prefixes += self._sizer.prefix_bytes(sizes)
        if config and head:
            use += head.memory_use(self._placed(self._model, placement), context_size_of(config, threads=1))
            process += 0 if head.is_built_in else head.file.vocab_size * _TOKEN_BYTES
        if sizes and self._draft and self._draft_sizer:
            draft_sizes = self._draft_sizer.for_draft(sizes)
            draft_config = self._draft_sizer.config(draft_sizes, placement)
            draft = self._placed(self._draft, placements.for_draft(placement, self._model, self._draft))
            use += draft.memory_use(context_size_of(draft_config, threads=1))
            prefixes += self._draft_sizer.prefix_bytes(draft_sizes)
            process += _vocab_bytes(self._draft)
        gpu_memory = tuple(
            GpuMemory(gpu.id, gpu.name, int(use.weights[row]), int(use.cache[row]), int(use.compute[row]))
            for row, gpu in enumerate(placement.gpus, 1)
        )
        in_ram = np.array([True, *(gpu.uses_ram for gpu in placement.gpus)])
        weights, cache, compute = (int(part[in_ram].sum()) for part in (use.weights, use.cache, use.compute))
        return MemoryPlan(
            placement,
            Estimate(weights, cache, compute, prefixes, process, gpu=sum(gpu.total for gpu in gpu_memory)),
            gpu_memory,
            context_length=context_length,
            cells=cells,
            config=config,
            draft_config=draft_config,
            offload_bytes=sizes.offload_bytes if sizes else 0,
            pooling=pooling,
            sizes=sizes,
            has_mtp_head=head is not None,
        )

    def _adapters_and_projector(self, placement: Placement) -> MemoryUse:
        """Estimate the LoRA adapters and the vision projector from the sizes of their files."""
        devices: PerDevice = np.eye(1 + len(placement.gpus))
        # An adapter lies with the layers that it changes.
        on_gpus = placement.gpu_layers / (self._model.layers + 1)
        with_layers = np.array([1 - on_gpus, *(on_gpus * share for share in placement.fractions)])
        adapters = with_layers * sum(_file_size(path, "adapter") for path, _ in self._settings.adapters)
        projector = devices[[None, *placement.gpus].index(placement.projector_gpu(self._settings))]
        projector = projector * (_file_size(self._spec.mmproj, "projector") if self._spec.mmproj else 0)
        # mtmd tells the size of its compute buffer only to C++, so half the weights stands in for it.
        return MemoryUse(adapters + projector, cache=np.zeros_like(projector), compute=projector / 2)


def _largest(least: KVSizes, most: KVSizes, fits: Callable[[KVSizes], bool]) -> KVSizes:
    """Return the largest sizes on the way from `least` to `most` that fit, or else `least`."""
    if fits(most):
        return most
    if not fits(least):
        return least
    between = [least.toward(most, step / _SEARCH_STEPS) for step in range(_SEARCH_STEPS)]
    return between[bisect_left(between, True, 1, key=lambda sizes: not fits(sizes)) - 1]


def _vocab_bytes(model: UnallocatedModel) -> int:
    return model.vocab_size * (_TOKEN_BYTES if model.is_pooling else _TOKEN_BYTES + _GRAMMAR_TOKEN_BYTES)


def _file_size(path: Path, role: str) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise ModelError(f"The {role} {path} cannot be read: {error.strerror}.") from None
