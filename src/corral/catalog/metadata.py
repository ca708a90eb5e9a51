"""A model's metadata under GGUF's keys, as far as its backend has any."""

from collections.abc import Mapping
from typing import Any

from corral.catalog.model import ModelInfo
from corral.catalog.weights.header import read_header
from corral.config import backends


def metadata_of(info: ModelInfo) -> Mapping[str, Any]:
    if info.reference:
        return {}
    if backends.of_file(info.path) == backends.LLAMA_CPP:
        return read_header(info.path).metadata
    from corral.catalog.weights import checkpoints  # With NumPy and gguf, which a GGUF file does not need.

    return {
        "general.architecture": info.architecture,
        f"{info.architecture}.context_length": info.trained_context,
        "tokenizer.chat_template": checkpoints.chat_template(info.path.parent),
    }
