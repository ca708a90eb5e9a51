"""The metadata that the settings replace, and libllama's form of it."""

import ctypes
from pathlib import Path

import llama_cpp

from corral.core.errors import ModelError
from corral.core.settings import Settings
from corral.core.settings.overrides import Value, parse_override
from corral.llama import header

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
