"""Reads the few values of a GGUF file's header that are needed before libllama loads the model."""

import os
import re
from ctypes import Structure, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corral.llama import library

EXPERTS = "ffn_(up|down|gate|gate_up)_(ch|)exps"
"""A pattern for the names of a layer's tensors that hold experts."""
_EXPERT_TENSOR = re.compile(rf"blk\.(\d+)\.{EXPERTS}".encode())

# Value types from gguf.h, and the getter of each. The getter of another type would abort.
_UINT32, _FLOAT32, _STRING, _ARRAY = 4, 6, 8, 9
_GETTERS = {
    _UINT32: ("gguf_get_val_u32", c_uint32),
    _FLOAT32: ("gguf_get_val_f32", c_float),
    _STRING: ("gguf_get_val_str", c_char_p),
    _ARRAY: ("gguf_get_arr_n", c_size_t),
}


class _InitParams(Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


@dataclass(frozen=True)
class GGUFHeader:
    """The values that `read` takes from a GGUF file, with no override applied."""

    architecture: str
    vocab_size: int
    heads: int
    """The number of attention heads, or 0 if it differs between layers."""
    rope_attn_factor: float
    has_classifier: bool
    """Whether the file has the classification head that a reranker needs."""
    mtp_layers: int
    """The number of layers for multi-token prediction, which follow the others."""
    expert_layers: frozenset[int]
    """The layers that have experts in this file, which may be one part of a model."""
    tensors: frozenset[bytes]
    """The names of the tensors in this file."""


def load_error(path: Path, remedy: str | None = None) -> Exception:
    """Make the error for a file that llama.cpp failed to load, with the reason from its log."""
    remedy = remedy or "Download it again, or choose another model."
    return library.error(f"llama.cpp cannot load {path}", remedy)


def read(path: Path) -> GGUFHeader:
    """Read the header with ggml's own parser, which leaves the tensor data alone."""
    library.start()
    open_file = library.bind("gguf_init_from_file", c_void_p, c_char_p, _InitParams)
    if not (file := open_file(os.fsencode(path), _InitParams(no_alloc=True))):
        raise load_error(path)
    architecture = (_value(file, "general.architecture", _STRING) or b"").decode(errors="replace")
    name_of = library.bind("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
    count = library.bind("gguf_get_n_tensors", c_int64, c_void_p)(file)
    tensors = {name_of(file, index) for index in range(count)}
    header = GGUFHeader(
        architecture,
        vocab_size=_value(file, "tokenizer.ggml.tokens", _ARRAY) or 0,
        heads=_value(file, f"{architecture}.attention.head_count", _UINT32) or 0,
        rope_attn_factor=_value(file, f"{architecture}.rope.scaling.attn_factor", _FLOAT32) or 1.0,
        has_classifier=not tensors.isdisjoint((b"cls.weight", b"cls.output.weight")),
        mtp_layers=_value(file, f"{architecture}.nextn_predict_layers", _UINT32) or 0,
        expert_layers=frozenset(int(found[1]) for name in tensors if (found := _EXPERT_TENSOR.match(name))),
        tensors=frozenset(tensors),
    )
    library.bind("gguf_free", None, c_void_p)(file)
    return header


def _value(file: int, key: str, kind: int) -> Any:
    """Return a key's value, or an array's length. Return None if the key is missing or has another type."""
    index = library.bind("gguf_find_key", c_int64, c_void_p, c_char_p)(file, key.encode())
    if index < 0 or library.bind("gguf_get_kv_type", c_int, c_void_p, c_int64)(file, index) != kind:
        return None
    return library.bind(*_GETTERS[kind], c_void_p, c_int64)(file, index)
