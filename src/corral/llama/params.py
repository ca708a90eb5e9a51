"""Turns settings into libllama's parameters."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import llama_cpp

from corral.core.settings import Settings
from corral.core.settings.overrides import Value
from corral.llama import overrides
from corral.llama.devices import Device
from corral.llama.shape import ContextSize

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
    params.kv_overrides = overrides.overrides_array(metadata)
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
