"""Reads the few values of a GGUF file's header that are needed before libllama loads the model."""

import os
from ctypes import Structure, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corral.core.errors import ModelError
from corral.llama import library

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


def load_error(path: Path, remedy: str | None = None) -> ModelError:
    """Make the error for a file that llama.cpp failed to load, with the reason from its log."""
    remedy = remedy or "Download it again, or choose another model."
    return ModelError(f"llama.cpp cannot load {path} ({library.take_error()}). {remedy}")


def read(path: Path) -> GGUFHeader:
    """Read the header with ggml's own parser, which leaves the tensor data alone."""
    library.start()
    open_file = library.bind("gguf_init_from_file", c_void_p, c_char_p, _InitParams)
    if not (file := open_file(os.fsencode(path), _InitParams(no_alloc=True))):
        raise load_error(path)
    architecture = (_value(file, "general.architecture", _STRING) or b"").decode(errors="replace")
    find_tensor = library.bind("gguf_find_tensor", c_int64, c_void_p, c_char_p)
    header = GGUFHeader(
        architecture,
        vocab_size=_value(file, "tokenizer.ggml.tokens", _ARRAY) or 0,
        heads=_value(file, f"{architecture}.attention.head_count", _UINT32) or 0,
        rope_attn_factor=_value(file, f"{architecture}.rope.scaling.attn_factor", _FLOAT32) or 1.0,
        has_classifier=any(find_tensor(file, name) >= 0 for name in (b"cls.weight", b"cls.output.weight")),
    )
    library.bind("gguf_free", None, c_void_p)(file)
    return header


def _value(file: int, key: str, kind: int) -> Any:
    """Return a key's value, or an array's length. Return None if the key is missing or has another type."""
    index = library.bind("gguf_find_key", c_int64, c_void_p, c_char_p)(file, key.encode())
    if index < 0 or library.bind("gguf_get_kv_type", c_int, c_void_p, c_int64)(file, index) != kind:
        return None
    return library.bind(*_GETTERS[kind], c_void_p, c_int64)(file, index)
