"""Turns settings into libllama's parameters."""

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import llama_cpp

from corral.config.model import Settings
from corral.config.values import Value, parse_override
from corral.core.errors import ModelError
from corral.llama import header
from corral.llama.devices import Device

# MERGED: The metadata that the settings replace, and libllama's form of it.


_MEMBERS = {
    int: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT, "val_i64"),
    float: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_FLOAT, "val_f64"),
    bool: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_BOOL, "val_bool"),
    str: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_STR, "val_str"),
}


def resolve_overrides(path: Path, settings: Settings) -> dict[str, Value]:
    written = dict(map(parse_override, settings.overrides))
    if not (settings.ngqa or settings.rms_norm_eps or settings.yarn_attn_factor):
        return written
    file = header.read(path)
    own: dict[str, Value] = {}
    if settings.ngqa:
        if not file.heads or file.heads % settings.ngqa:
            raise ModelError(f"ngqa {settings.ngqa} does not divide the heads of {path}. Leave it out.")
        own["attention.head_count_kv"] = file.heads // settings.ngqa
    if settings.rms_norm_eps:
        own["attention.layer_norm_rms_epsilon"] = settings.rms_norm_eps
    if settings.yarn_attn_factor:
        # llama_context overwrites the parameter of that name whenever YaRN is on, but applies this key.
        own["rope.scaling.attn_factor"] = file.rope_attn_factor * settings.yarn_attn_factor
    return {f"{file.architecture}.{key}": value for key, value in own.items()} | written


def overrides_array(overrides: dict[str, Value]) -> "ctypes.Array[llama_cpp.llama_model_kv_override]":
    """Ended by an entry with an empty key."""
    array = (llama_cpp.llama_model_kv_override * (len(overrides) + 1))()
    for entry, (key, value) in zip(array, overrides.items(), strict=False):
        entry.tag, member = _MEMBERS[type(value)]
        entry.key = key.encode()
        setattr(entry.value, member, value.encode() if isinstance(value, str) else value)
    return array


# MERGED: The sizes for which a context allocates its memory.


STEP_TOKENS = 512
"""The default of `batch_tokens`."""


@dataclass(frozen=True)
class ContextSize:
    cells: int
    sequences: int
    batch_tokens: int
    outputs: int
    threads: int
    pools: bool = False
    """It gives embeddings, even of a model that generates."""


# MERGED: How the settings stretch a model's rotary positions.


_SCALINGS = {
    "none": llama_cpp.LLAMA_ROPE_SCALING_TYPE_NONE,
    "linear": llama_cpp.LLAMA_ROPE_SCALING_TYPE_LINEAR,
    "yarn": llama_cpp.LLAMA_ROPE_SCALING_TYPE_YARN,
}
_AS_GIVEN = (
    "rope_freq_base",
    "rope_freq_scale",
    "yarn_ext_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_orig_ctx",
)
_USUAL_BASES = (10_000, 500_000)
_SHORTEST_STRETCHED = 2048


def rope_params(
    settings: Settings, trained_context: int, own: Callable[[str], str | None]
) -> dict[str, float]:
    """The context's parameters that differ from the model's. `own` reads its keys under `rope.`."""
    chosen = {name: value for name in _AS_GIVEN if (value := getattr(settings, name)) is not None}
    scaling = settings.rope_scaling
    if not scaling and settings.rope_freq_scale and own("scaling.type") == "none":
        scaling = "linear"  # Or libllama would drop the scale.
    if scaling:
        chosen["rope_scaling_type"] = _SCALINGS[scaling]
    if settings.auto_rope and not chosen and (base := _raised_base(settings.context, trained_context, own)):
        chosen["rope_freq_base"] = base
    return chosen


def _raised_base(context: int | None, trained: int, own: Callable[[str], str | None]) -> float | None:
    """KoboldCpp's rule, for a model that its makers have not stretched already."""
    base, factor = float(own("freq_base") or 10_000), float(own("scaling.factor") or own("scale_linear") or 1)
    plain = base in _USUAL_BASES and factor in (0, 1) and own("scaling.type") != "yarn"
    if not (plain and context and context > max(trained, _SHORTEST_STRETCHED) and trained > math.tau):
        return None
    return math.pow(base, math.log(context / math.tau) / math.log(trained / math.tau))


def stretched_context(settings: Settings, trained_context: int, own: Callable[[str], str | None]) -> int:
    """The window that the model is fit for, once its positions are scaled."""
    if not settings.rope_freq_scale:
        return trained_context
    original = settings.yarn_orig_ctx or int(own("scaling.original_context_length") or trained_context)
    return int(original / min(settings.rope_freq_scale, 1))


Progress = Callable[[float], object]
"""Is told the share that is done, from 0 to 1."""

# From ggml.h.
_CACHE_TYPES = {
    "f32": 0,
    "f16": 1,
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "q8_0": 8,
    "iq4_nl": 20,
    "bf16": 30,
}
_LOAD_MODES = {
    (False, False): llama_cpp.LLAMA_LOAD_MODE_NONE,
    (True, False): llama_cpp.LLAMA_LOAD_MODE_MMAP,
    (False, True): llama_cpp.LLAMA_LOAD_MODE_MLOCK,
    (True, True): llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK,
}


@dataclass(frozen=True)
class Placement:
    """Where the weights go, and what computes with them."""

    mapped: bool = True
    gpus: Sequence[Device] = ()
    gpu_layers: int = 0
    threads: int = 1


def for_model(
    settings: Settings, placement: Placement, metadata: dict[str, Value], progress: Progress | None = None
) -> llama_cpp.llama_model_params:
    """It owns the arrays that it points to, so it must outlive the model."""
    params: llama_cpp.llama_model_params = llama_cpp.llama_model_default_params()
    params.load_mode = _LOAD_MODES[placement.mapped, settings.mlock]
    if placement.mapped and not settings.mlock and settings.mmap is None:
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_AUTO  # Some GPUs are slow with mapped weights.
    handles = [gpu.handle for gpu in placement.gpus]
    devices = (ctypes.c_void_p * (len(handles) + 1))(*handles)
    vars(params)["kept"] = devices  # The binding types that field as a bare address.
    params.devices = ctypes.addressof(devices)  # type: ignore[assignment]
    params.n_gpu_layers = placement.gpu_layers
    if len(handles) > 1:
        if settings.split_mode == "row":
            params.split_mode, params.main_gpu = llama_cpp.LLAMA_SPLIT_MODE_ROW, settings.main_gpu or 0
        shares = settings.tensor_split[: len(handles)]
        params.tensor_split = (ctypes.c_float * llama_cpp.llama_max_devices())(*shares)
    params.kv_overrides = overrides_array(metadata)
    if progress:
        params.progress_callback = llama_cpp.llama_progress_callback(lambda done, _: progress(done) or True)
    return params


def for_context(settings: Settings, shape: ContextSize) -> llama_cpp.llama_context_params:
    if not shape.sequences <= shape.outputs <= shape.batch_tokens <= shape.cells:
        raise ValueError(f"libllama aborts on {shape}")
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.n_ctx = shape.cells
    params.n_seq_max = shape.sequences
    # One micro-batch: pooling over several is wrong, and a later one may reclaim an earlier one's window.
    params.n_batch = params.n_ubatch = shape.batch_tokens
    params.n_outputs_max = shape.outputs
    params.n_threads, params.n_threads_batch = shape.threads, settings.batch_threads or shape.threads
    params.kv_unified = True
    params.swa_full = False
    params.no_perf = True
    params.offload_kqv = not settings.low_vram
    params.type_k, params.type_v = (_CACHE_TYPES[name] for name in settings.cache_types)
    if settings.flash_attention is not None:
        params.flash_attn_type = int(settings.flash_attention)
    return params


def set_threads(context: llama_cpp.llama_context_p, settings: Settings, threads: int) -> None:
    llama_cpp.llama_set_n_threads(context, threads, settings.batch_threads or threads)
