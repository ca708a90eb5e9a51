"""Chooses the window, the pool and the other limits from the model, the settings and free memory."""

from pathlib import Path

from corral.core.settings import Settings
from corral.engine.limits import Limits
from corral.llama.footprint import Footprint
from corral.llama.model import Model

_STEP_TOKENS = 512
# Each output is a row of logits, 0.6 MB in a large vocabulary.
_STEP_OUTPUTS = 128
_LANES = 64
# A lane of a checkpointed model has its running state allocated up front.
_CHECKPOINTED_LANES = 16
_READ_WEIGHTS_SHARE = 0.125
# Shares of the memory that is free once the weights are loaded.
_POOL_SHARE, _RUNNING_STATE_SHARE, _CHECKPOINT_SHARE = 0.25, 0.1, 0.1
_RAM_TIER_SHARE, _LARGEST_RAM_TIER_BYTES = 0.1, 2**30
_SMALLEST_POOL, _LARGEST_POOL = 2048, 131072


def should_map(parts: list[Path], free_bytes: int) -> bool:
    """Weights that are read instead can lie on huge pages, which is faster, but cannot be paged out or shared."""
    return sum(part.stat().st_size for part in parts) > free_bytes * _READ_WEIGHTS_SHARE


def choose_context(model: Model, settings: Settings, most: int) -> int:
    """The window of one request: the setting, or else the model's own, up to `most`."""
    trained = model.trained_context or most
    context = settings.context or min(trained, most)
    return min(context, trained) if model.has_position_table else context


def choose_limits(model: Model, footprint: Footprint, settings: Settings, free_bytes: int) -> Limits:
    window = model.sliding_window if footprint.window_cell_bytes else 0
    state_bytes = footprint.recurrent_bytes + window * footprint.window_cell_bytes
    lanes, checkpoints = _LANES, 1
    if state_bytes:
        lanes = _clamp(free_bytes * _RUNNING_STATE_SHARE / state_bytes, 2, _CHECKPOINTED_LANES)
        checkpoints = _clamp(free_bytes * _CHECKPOINT_SHARE / state_bytes, 2, 16 * lanes)
    wanted = min(2 * (settings.context or model.trained_context or _LARGEST_POOL), _LARGEST_POOL)
    affordable = free_bytes * _POOL_SHARE / max(footprint.cell_bytes, 1)
    cells = settings.kv_tokens or max(
        _clamp(affordable, _SMALLEST_POOL, max(wanted, 4 * _SMALLEST_POOL)), settings.context or 0
    )
    step_tokens = min(_STEP_TOKENS, cells)
    lanes = min(lanes, step_tokens - 1)
    return Limits(
        cells=cells,
        lanes=lanes,
        step_tokens=step_tokens,
        step_outputs=min(_STEP_OUTPUTS, step_tokens),
        window=window,
        # As llama_kv_cache_iswa sizes it, before padding.
        window_cells=min(cells, window * lanes + step_tokens),
        recurrent=model.is_recurrent,
        checkpoints=checkpoints,
    )


def choose_ram_tier_bytes(settings: Settings, free_bytes: int) -> int:
    chosen = min(int(free_bytes * _RAM_TIER_SHARE), _LARGEST_RAM_TIER_BYTES)
    return chosen if settings.cache_ram is None else settings.cache_ram


def _clamp(value: float, least: int, most: int) -> int:
    return max(least, min(int(value), most))
