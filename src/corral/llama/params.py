"""Translates a model's settings into libllama's parameters, metadata overrides and RoPE scaling."""

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import llama_cpp

from corral.config.model import Settings
from corral.config.values import Value, parse_override
from corral.core.errors import ModelError
from corral.llama import devices, header
from corral.llama.devices import Device

Progress = Callable[[float], object]
"""A callback that is given the fraction of a load that is done, from 0 to 1."""
RopeMetadata = Callable[[str], str | None]
"""A function that reads the model's metadata keys under `<architecture>.rope.`."""

PADDING_CELLS = 256
"""libllama rounds the size of each KV cache up to a multiple of this."""

# Values of ggml_type, from ggml.h.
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
# The keys are (mmap, mlock).
_LOAD_MODES = {
    (False, False): llama_cpp.LLAMA_LOAD_MODE_NONE,
    (True, False): llama_cpp.LLAMA_LOAD_MODE_MMAP,
    (False, True): llama_cpp.LLAMA_LOAD_MODE_MLOCK,
    (True, True): llama_cpp.LLAMA_LOAD_MODE_MMAP_MLOCK,
}
_SPLIT_MODES = {
    "layer": llama_cpp.LLAMA_SPLIT_MODE_LAYER,
    "row": llama_cpp.LLAMA_SPLIT_MODE_ROW,
    "tensor": llama_cpp.LLAMA_SPLIT_MODE_TENSOR,
}
# For each type of override, its tag and its member of the union in llama_model_kv_override.
_OVERRIDE_TYPES = {
    int: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_INT, "val_i64"),
    float: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_FLOAT, "val_f64"),
    bool: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_BOOL, "val_bool"),
    str: (llama_cpp.LLAMA_KV_OVERRIDE_TYPE_STR, "val_str"),
}
_ROPE_SCALING_TYPES = {
    "none": llama_cpp.LLAMA_ROPE_SCALING_TYPE_NONE,
    "linear": llama_cpp.LLAMA_ROPE_SCALING_TYPE_LINEAR,
    "yarn": llama_cpp.LLAMA_ROPE_SCALING_TYPE_YARN,
}
# These settings have the same names in llama_context_params.
_ROPE_SETTINGS = (
    "rope_freq_base",
    "rope_freq_scale",
    "yarn_ext_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_orig_ctx",
)
# `auto_rope` leaves alone a model with any other RoPE base, and a context length up to this one.
_USUAL_ROPE_BASES = (10_000, 500_000)
_AUTO_ROPE_ABOVE_TOKENS = 2048
# An MTP head's compute buffer grows with its batch, and is as large as its model's would be.
_MAX_HEAD_BATCH_TOKENS = 256


@dataclass(frozen=True)
class ContextSize:
    """The limits for which a context allocates its memory, and its number of threads."""

    cells: int
    """The size of the KV cache in tokens, which all sequences share (`n_ctx`)."""
    sequences: int
    """The number of sequence ids (`n_seq_max`)."""
    batch_tokens: int
    """The most tokens in one decode call (`n_batch` and `n_ubatch`)."""
    outputs: int
    """The most rows of logits or embeddings from one decode call (`n_outputs_max`)."""
    threads: int
    embeddings: bool = False
    """Whether the context gives pooled embeddings, even if its model generates."""
    rollback_tokens: int = 0
    """How many tokens a recurrent state can be cut back by. Each takes another state for each sequence (`n_rs_seq`)."""

    def for_mtp_head(self) -> "ContextSize":
        """Return the size of the context of an MTP head, which drafts one token at a time for each sequence."""
        batch_tokens = max(min(self.batch_tokens, _MAX_HEAD_BATCH_TOKENS), self.sequences)
        return ContextSize(self.cells, self.sequences, batch_tokens, self.sequences, self.threads)


@dataclass(frozen=True)
class Placement:
    """Where a model's weights lie. The default is all in RAM, with no GPU in use."""

    gpus: tuple[Device, ...] = ()
    gpu_layers: int = 0
    """How many of the last layers are on the GPUs. The output layer counts as one."""
    cpu_expert_layers: tuple[int, ...] = ()
    """Those of the GPUs' layers whose experts stay in RAM."""
    shares: tuple[float, ...] = ()
    """Each GPU's share of the layers, in any unit. Without them the shares are equal."""

    @property
    def fractions(self) -> list[float]:
        """Each GPU's fraction of the layers."""
        shares = self.shares or [1] * len(self.gpus)
        return [share / sum(shares) for share in shares]

    def projector_gpu(self, settings: Settings) -> Device | None:
        """Return the GPU that holds the vision projector, if one does. It is the one with the largest share."""
        if not (self.gpu_layers and settings.mmproj_offload):
            return None
        return self.gpus[self.fractions.index(max(self.fractions))]


def model_params(
    settings: Settings,
    placement: Placement,
    metadata: dict[str, Value],
    *,
    mapped: bool,
    mtp_layers: int,
) -> llama_cpp.llama_model_params:
    """Build `llama_model_params`. The result owns the arrays that it points to, so it must outlive the model."""
    params: llama_cpp.llama_model_params = llama_cpp.llama_model_default_params()
    params.load_mode = _LOAD_MODES[mapped, settings.mlock]
    if mapped and not settings.mlock and settings.mmap is None:
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_AUTO  # Some GPUs are slow with mapped weights.
    handles = (ctypes.c_void_p * (len(placement.gpus) + 1))(*(gpu.handle for gpu in placement.gpus))
    tensor_overrides = _tensor_overrides(settings, placement)
    vars(params)["kept"] = (
        handles,
        tensor_overrides,
    )  # These fields are bare addresses, which keep nothing alive.
    params.devices = ctypes.addressof(handles)  # type: ignore[assignment]
    params.tensor_buft_overrides = ctypes.addressof(tensor_overrides)  # type: ignore[assignment]
    # libllama counts the layers for multi-token prediction, although it does not load them.
    params.n_gpu_layers = placement.gpu_layers + mtp_layers if placement.gpu_layers else 0
    if len(placement.gpus) > 1:
        params.split_mode = _SPLIT_MODES[devices.split_mode(settings, placement.gpus)]
        params.main_gpu = settings.main_gpu or 0
        params.tensor_split = (ctypes.c_float * llama_cpp.llama_max_devices())(*placement.fractions)
    params.kv_overrides = _overrides_array(metadata)
    return params


class _TensorOverride(ctypes.Structure):
    """libllama's `llama_model_tensor_buft_override`."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _tensor_overrides(settings: Settings, placement: Placement) -> "ctypes.Array[_TensorOverride]":
    """Build the array that says which tensors lie apart from their layers. The first match decides."""
    overrides = settings.tensor_overrides if placement.gpus else []
    if layers := "|".join(map(str, placement.cpu_expert_layers)):
        overrides.append((rf"blk\.({layers})\.{header.EXPERTS}", "CPU"))
    entries = (
        _TensorOverride(pattern.encode(), devices.buffer_type(name, placement.gpus))
        for pattern, name in overrides
    )
    return (_TensorOverride * (len(overrides) + 1))(*entries)


def context_params(settings: Settings, size: ContextSize) -> llama_cpp.llama_context_params:
    """Build `llama_context_params` for one unified KV cache. The model adds pooling and RoPE."""
    is_ordered = size.sequences <= size.outputs <= size.batch_tokens <= size.cells
    if not is_ordered or (size.rollback_tokens and size.rollback_tokens + 1 >= size.batch_tokens):
        raise ValueError(f"libllama aborts on {size}")
    params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
    params.n_ctx = size.cells
    params.n_seq_max = size.sequences
    # A batch is one micro-batch: pooling over several is wrong, and a later one may reclaim the
    # sliding-window cells of an earlier one.
    params.n_batch = params.n_ubatch = size.batch_tokens
    params.n_outputs_max = size.outputs
    params.n_rs_seq = size.rollback_tokens
    params.n_threads, params.n_threads_batch = size.threads, settings.batch_threads or size.threads
    params.kv_unified = True
    params.swa_full = False
    params.no_perf = True
    params.offload_kqv = not settings.low_vram
    params.op_offload = settings.op_offload
    params.type_k, params.type_v = (_CACHE_TYPES[name] for name in settings.cache_types)
    if settings.flash_attention is not None:
        params.flash_attn_type = int(settings.flash_attention)
    return params


def resolve_overrides(path: Path, settings: Settings) -> dict[str, Value]:
    """Return the metadata overrides: those that other settings imply, and the explicit ones, which win."""
    explicit = dict(map(parse_override, settings.overrides))
    if not (settings.ngqa or settings.rms_norm_eps or settings.yarn_attn_factor):
        return explicit
    file = header.read(path)
    derived: dict[str, Value] = {}
    if settings.ngqa:
        if not file.heads or file.heads % settings.ngqa:
            raise ModelError(f"ngqa {settings.ngqa} does not divide the heads of {path}. Leave it out.")
        derived["attention.head_count_kv"] = file.heads // settings.ngqa
    if settings.rms_norm_eps:
        derived["attention.layer_norm_rms_epsilon"] = settings.rms_norm_eps
    if settings.yarn_attn_factor:
        # llama_context overwrites the parameter of that name whenever YaRN is on, but applies this key.
        derived["rope.scaling.attn_factor"] = file.rope_attn_factor * settings.yarn_attn_factor
    return {f"{file.architecture}.{key}": value for key, value in derived.items()} | explicit


def _overrides_array(overrides: dict[str, Value]) -> "ctypes.Array[llama_cpp.llama_model_kv_override]":
    """Build libllama's array of overrides, which ends with an entry whose key is empty."""
    array = (llama_cpp.llama_model_kv_override * (len(overrides) + 1))()
    for entry, (key, value) in zip(array, overrides.items(), strict=False):
        entry.tag, member = _OVERRIDE_TYPES[type(value)]
        entry.key = key.encode()
        setattr(entry.value, member, value.encode() if isinstance(value, str) else value)
    return array


def rope_params(settings: Settings, trained_context: int, metadata: RopeMetadata) -> dict[str, float]:
    """Return the RoPE fields of `llama_context_params` that the settings change."""
    changed = {name: value for name in _ROPE_SETTINGS if (value := getattr(settings, name)) is not None}
    scaling = settings.rope_scaling
    if not scaling and settings.rope_freq_scale and metadata("scaling.type") == "none":
        scaling = "linear"  # Otherwise libllama would ignore the scale.
    if scaling:
        changed["rope_scaling_type"] = _ROPE_SCALING_TYPES[scaling]
    if (
        settings.auto_rope
        and not changed
        and (base := _auto_rope_base(settings.context, trained_context, metadata))
    ):
        changed["rope_freq_base"] = base
    return changed


def _auto_rope_base(context: int | None, trained: int, metadata: RopeMetadata) -> float | None:
    """Return a RoPE base that stretches the model to `context`, by KoboldCpp's rule.

    Return None if none is needed, or if the model's makers have scaled it already.
    """
    base = float(metadata("freq_base") or 10_000)
    factor = float(metadata("scaling.factor") or metadata("scale_linear") or 1)
    is_unscaled = base in _USUAL_ROPE_BASES and factor in (0, 1) and metadata("scaling.type") != "yarn"
    if not (
        is_unscaled and context and context > max(trained, _AUTO_ROPE_ABOVE_TOKENS) and trained > math.tau
    ):
        return None
    return math.pow(base, math.log(context / math.tau) / math.log(trained / math.tau))


def scaled_context(settings: Settings, trained_context: int, metadata: RopeMetadata) -> int:
    """Return the context length that the model supports once `rope_freq_scale` is applied."""
    if not settings.rope_freq_scale:
        return trained_context
    original = settings.yarn_orig_ctx or int(metadata("scaling.original_context_length") or trained_context)
    return int(original / min(settings.rope_freq_scale, 1))
