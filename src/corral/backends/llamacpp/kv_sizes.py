"""The sizes of a generating model's caches: the least that work, and those worth having in a given amount of memory."""

from dataclasses import dataclass, replace

from corral.engine.config import SchedulerConfig
from corral.engine.device_profile import CPU, LARGE_GPU, LARGE_GPU_BYTES, SMALL_GPU, DeviceProfile
from corral.engine.spec_decode import ngram
from corral.llama.model import ModelBase, UnallocatedModel
from corral.llama.params import PADDING_CELLS, ContextSize, Placement

# The default size of the KV cache, in cells. Up to the useful size it is worth any share of the memory.
_MIN_CELLS, _USEFUL_CELLS, _MAX_CELLS = 2048, 8192, 131072
# This is libllama's LLAMA_MAX_SEQ.
_MAX_SEQUENCE_IDS = 256
# A step has an output for each sequence id, and this many more for drafts. Each is 0.6 MB with a large vocabulary.
_DRAFT_OUTPUTS, _MIN_OUTPUTS = 64, 128
# Each slot of a checkpointed model has a running state, which is allocated up front. Other slots cost nothing.
_MIN_CHECKPOINTED_SLOTS, _USEFUL_CHECKPOINTED_SLOTS, _CHECKPOINTED_DRAFT_SLOTS = 2, 4, 16
# Each token of rollback takes another recurrent state for every slot. With only n-grams to draft from, that is worth
# it where this many slots remain.
_DEFAULT_ROLLBACK_TOKENS, _MAX_ROLLBACK_TOKENS, _SLOTS_BEFORE_ROLLBACK = 3, 8, 48
# A tool loop needs checkpoints at the last user message, at the previous turn, and twice in this turn.
_MIN_CHECKPOINTS = 4
_MAX_CHECKPOINTS_PER_SLOT = 16
# These are shares of the RAM that is free once the weights are loaded.
_CHECKPOINT_SHARE, _OFFLOAD_SHARE = 0.1, 0.1
_MAX_OFFLOAD_BYTES = 2**30


@dataclass(frozen=True)
class KVSizes:
    """The sizes that can be traded for memory in a model that generates."""

    cells: int
    slots: int
    """The slots, and those sequence ids that hold checkpoints on the device."""
    checkpoints: int
    offload_bytes: int
    token_budget: int
    rollback_tokens: int = 0

    def toward(self, larger: "KVSizes", share: float) -> "KVSizes":
        """Return the sizes that lie `share` of the way to `larger`.

        The RAM for offloading grows over the second half of the way, and all the rest over the first.
        """
        cache_share, offload_share = min(2 * share, 1), max(2 * share - 1, 0)
        cells = _between(self.cells, larger.cells, cache_share)
        return KVSizes(
            cells=cells if cells == larger.cells else max(cells - cells % PADDING_CELLS, self.cells),
            slots=_between(self.slots, larger.slots, cache_share),
            checkpoints=_between(self.checkpoints, larger.checkpoints, cache_share),
            offload_bytes=_between(self.offload_bytes, larger.offload_bytes, offload_share),
            token_budget=_between(self.token_budget, larger.token_budget, cache_share),
            rollback_tokens=_between(self.rollback_tokens, larger.rollback_tokens, cache_share),
        )


@dataclass(frozen=True)
class CacheRates:
    """What a model's caches grow by, in bytes."""

    cell: float
    """The KV cache of one token in the full-attention layers."""
    window_cell: float
    """The KV cache of one token in the sliding-window layers."""
    recurrent: float
    """The state of one sequence in the recurrent layers."""

    @classmethod
    def of(cls, model: UnallocatedModel) -> "CacheRates":
        """Measure each rate as the difference between two small contexts."""
        window = model.sliding_window
        base = ContextSize(2 * window + 2 * PADDING_CELLS, sequences=1, batch_tokens=2, outputs=2, threads=1)

        def growth(**changes: int) -> float:
            sizes = replace(base, **changes), base  # type: ignore[arg-type]
            after, before = (model.memory_use(size).cache.sum() for size in sizes)
            return float(after - before)

        # The sliding-window cache holds a window for each sequence, and one batch.
        window_cell = growth(batch_tokens=2 + PADDING_CELLS) / PADDING_CELLS if window else 0
        second_window = (_padded(2 * window + 2) - _padded(window + 2)) * window_cell
        return cls(
            cell=growth(cells=base.cells + PADDING_CELLS) / PADDING_CELLS,
            window_cell=window_cell,
            recurrent=growth(sequences=2) - second_window if model.is_recurrent else 0,
        )


class KVSizer:
    """Gives the least and the wanted `KVSizes` of a model that generates, and the scheduler's limits for each."""

    def __init__(self, model: UnallocatedModel, cell_range: tuple[int, int] | None = None) -> None:
        """A draft model is given the `cell_range` of the model that it drafts for."""
        self._model, self._settings = model, model.settings
        self.cell_range = cell_range or self._default_cell_range()
        """The smallest and the largest KV cache that may be chosen."""
        self._rates = rates = CacheRates.of(model)
        # A file may name a sliding window for which libllama keeps no cache.
        self._sliding_window = model.sliding_window if rates.window_cell else 0
        self._running_state_bytes = rates.recurrent + self._sliding_window * rates.window_cell
        self._checkpointed = model.is_recurrent or self._sliding_window > 0
        # A window is shared by its positions and through the spare id, which would lose a recurrent state's rollback.
        shares_window = model.can_offload and model.position_axes == 1 and not model.is_recurrent
        self._has_device_checkpoints = shares_window if self._sliding_window else model.is_recurrent

    def _default_cell_range(self) -> tuple[int, int]:
        settings = self._settings
        if settings.kv_tokens:
            return settings.kv_tokens, settings.kv_tokens
        context_length = settings.context or self._model.native_context or _MAX_CELLS
        largest = max(min(2 * context_length, _MAX_CELLS), _USEFUL_CELLS, settings.context or 0)
        return settings.context or _MIN_CELLS, largest

    @property
    def least(self) -> KVSizes:
        """The smallest sizes that the settings allow."""
        slots, checkpoints = (
            (_MIN_CHECKPOINTED_SLOTS, _MIN_CHECKPOINTS) if self._checkpointed else (CPU.slots, 1)
        )
        offload_bytes = self._settings.cache_ram if self._model.can_offload else 0
        return KVSizes(self.cell_range[0], slots, checkpoints, offload_bytes or 0, self._model.token_budget)

    def useful(self, context_length: int = 0) -> KVSizes:
        """Return the sizes that are worth any share of the memory, with room for at least this context length."""
        own = min(self._settings.context or self._model.native_context or _USEFUL_CELLS, _USEFUL_CELLS)
        cells = _clamp(max(own, context_length, _MIN_CELLS), *self.cell_range)
        return replace(self.least, cells=cells, slots=max(self.least.slots, _USEFUL_CHECKPOINTED_SLOTS))

    def wanted(
        self,
        floor: KVSizes,
        placement: Placement,
        *,
        cell_bytes: float,
        slot_bytes: float,
        ram_bytes: float,
        with_head: bool,
    ) -> KVSizes:
        """Return the sizes that are worth having, which are at least `floor`.

        The KV cache may take `cell_bytes` and the slots' running states `slot_bytes`, on the devices that hold them.
        `ram_bytes` is the RAM that the weights leave free. `with_head` says that an MTP head is to draft.
        """
        cells = _clamp(cell_bytes / max(self._rates.cell, 1), floor.cells, self.cell_range[1])
        device = self._device(placement)
        most_slots = device.running_states if self._checkpointed else device.slots
        most_slots = max(most_slots, self._settings.parallel or 0, floor.slots)
        token_budget = self._settings.batch_tokens or device.token_budget
        sizes = replace(floor, cells=cells, slots=most_slots, token_budget=token_budget)
        if self._settings.cache_ram is None and self._model.can_offload:
            sizes = replace(sizes, offload_bytes=_clamp(ram_bytes * _OFFLOAD_SHARE, 0, _MAX_OFFLOAD_BYTES))
        if not self._checkpointed:
            return sizes
        state_bytes = max(self._running_state_bytes, 1)
        if device is not CPU:  # Nothing else has a use for what the KV cache leaves of its share of a GPU.
            slot_bytes += max(cell_bytes - cells * self._rates.cell, 0) / 2
        rollback_tokens = self._rollback_tokens(slot_bytes, most_slots, with_head=with_head)
        slots = _clamp(slot_bytes / self._slot_bytes(rollback_tokens), floor.slots, most_slots)
        if not self._model.is_recurrent and slot_bytes >= cells * self._rates.window_cell:
            slots = (
                most_slots  # The windows' cache is never larger than the other, so more slots cost nothing.
            )
        checkpoints = ram_bytes * _CHECKPOINT_SHARE / state_bytes
        most_checkpoints = _MAX_CHECKPOINTS_PER_SLOT * slots
        return replace(
            sizes,
            slots=slots,
            checkpoints=_clamp(checkpoints, _MIN_CHECKPOINTS, most_checkpoints),
            rollback_tokens=rollback_tokens,
        )

    def _slot_bytes(self, rollback_tokens: int) -> float:
        return max(self._running_state_bytes + rollback_tokens * self._rates.recurrent, 1)

    def _rollback_tokens(self, slot_bytes: float, most_slots: int, *, with_head: bool) -> int:
        """Return the rollback that is worth its part of the memory for the slots' running states."""
        settings = self._settings
        if not (settings.drafts and self._model.can_roll_back):
            return 0
        tokens = min(settings.n_draft or _DEFAULT_ROLLBACK_TOKENS, _MAX_ROLLBACK_TOKENS)
        drafts_every_step = settings.draft_model or with_head
        slots = _USEFUL_CHECKPOINTED_SLOTS if drafts_every_step else min(_SLOTS_BEFORE_ROLLBACK, most_slots)
        return tokens if slot_bytes >= self._slot_bytes(tokens) * (settings.parallel or slots) else 0

    def _device(self, placement: Placement) -> DeviceProfile:
        """Choose the profile of the device on which the model's steps take most of their time."""
        if (
            placement.gpu_layers <= self._model.layers
            or placement.cpu_expert_layers
            or self._settings.low_vram
            or any(device.upper() == "CPU" for _, device in self._settings.tensor_overrides)
        ):
            return CPU
        is_large = all(gpu.total_bytes >= LARGE_GPU_BYTES and not gpu.uses_ram for gpu in placement.gpus)
        return LARGE_GPU if is_large else SMALL_GPU

    def for_draft(self, target: KVSizes) -> KVSizes:
        """Return the sizes of this model as a draft model, whose KV cache must hold what the target's does."""
        most_slots = _CHECKPOINTED_DRAFT_SLOTS if self._checkpointed else CPU.slots
        slots, least = min(target.slots, most_slots), self.least
        # Each slot goes back to a checkpoint of its own after a draft that is rejected.
        checkpoints = least.checkpoints + (slots if self._checkpointed else 0)
        return replace(least, cells=target.cells, slots=slots, checkpoints=checkpoints)

    def config(self, sizes: KVSizes, placement: Placement) -> SchedulerConfig:
        """Return the scheduler's limits at these sizes."""
        token_budget = min(sizes.token_budget, sizes.cells)
        most_ids = min(token_budget, _MAX_SEQUENCE_IDS)
        slots = 1 if self._model.needs_single_sequence else min(sizes.slots, most_ids - 1)
        device, device_checkpoints = self._device(placement), 0
        if self._has_device_checkpoints:
            spare = slots - max(self._settings.parallel or 0, _USEFUL_CHECKPOINTED_SLOTS)
            device_checkpoints = _clamp(slots * device.device_checkpoint_share, 0, spare)
        sequence_ids = slots + (1 if self._model.can_offload else 0)
        return SchedulerConfig(
            cells=sizes.cells,
            slots=slots - device_checkpoints,
            token_budget=token_budget,
            max_outputs=min(max(slots + _DRAFT_OUTPUTS, _MIN_OUTPUTS), token_budget),
            device=device,
            sliding_window=self._sliding_window,
            # This is how llama_kv_cache_iswa sizes it, before padding.
            sliding_window_cells=min(sizes.cells, self._sliding_window * sequence_ids + token_budget),
            recurrent=self._model.is_recurrent,
            rollback_tokens=min(sizes.rollback_tokens, token_budget - 2),
            checkpoints=sizes.checkpoints,
            device_checkpoints=device_checkpoints,
            parallel=self._settings.parallel if self._model.can_batch else 1,
            can_offload=self._model.can_offload,
            cache_replies=self._settings.prompt_cache_all,
        )

    def prefix_bytes(self, sizes: KVSizes) -> int:
        """Return the RAM that offloaded prefixes, checkpoints and the indexes of n-grams may grow to."""
        ngram_bytes = sizes.slots * ngram.table_bytes(sizes.cells) if self._settings.drafts else 0
        return int(ngram_bytes + sizes.offload_bytes + sizes.checkpoints * self._running_state_bytes)


def context_size_of(config: SchedulerConfig, threads: int) -> ContextSize:
    """Return the size of the libllama context that a scheduler with these limits needs."""
    return ContextSize(
        cells=config.cells,
        sequences=config.sequence_ids,
        batch_tokens=config.token_budget,
        outputs=config.max_outputs,
        threads=threads,
        rollback_tokens=config.rollback_tokens,
    )


def choose_context_length(model: ModelBase, limit: int) -> int:
    """Return the context length of one request: the setting, or else the model's own up to `limit`."""
    native = model.native_context or limit
    context_length = model.settings.context or min(native, limit)
    return min(context_length, native) if model.has_position_table else context_length


def _padded(cells: int) -> int:
    return cells + -cells % PADDING_CELLS


def _between(least: int, most: int, share: float) -> int:
    return least + int((most - least) * share)


def _clamp(value: float, least: int, most: int) -> int:
    return max(least, min(int(value), most))
