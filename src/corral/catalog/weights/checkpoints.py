"""Inspects a checkpoint that the transformers backend runs unconverted.

The path of such a model is that of its config.json. This module imports NumPy and gguf, so it is imported
only when a checkpoint turns up.
"""

import math
from pathlib import Path

from safetensors import SafetensorError, safe_open

from corral.catalog.convert import Checkpoint
from corral.catalog.convert.checkpoint import UnconvertibleError
from corral.catalog.convert.config import UnknownPoolingError, read_config, read_pooling
from corral.catalog.filenames import model_parts
from corral.config.backends import CONFIG
from corral.core.errors import ModelError
from corral.core.model_info import Kind

AUTOGPTQ_CONFIG = "quantize_config.json"
"""The file that marks a checkpoint as quantized by AutoGPTQ."""


def needs_transformers(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint cannot be converted, but is of a kind that the transformers backend runs."""
    try:
        read_config(checkpoint)
    except UnconvertibleError:
        return checkpoint.kind() is not None
    except ModelError:  # The conversion will report this error.
        return False
    return checkpoint.has(AUTOGPTQ_CONFIG)


def kind_of(checkpoint: Checkpoint) -> Kind:
    """Return what a checkpoint does, judged by its class in config.json. Raises `ModelError` if unsupported."""
    if kind := checkpoint.kind():
        return kind
    raise ModelError(f"{checkpoint.source} is no decoder, text encoder or reranker; choose another model.")


def chat_template(folder: Path) -> str:
    """Return a checkpoint's default chat template, or "" if it has none."""
    return Checkpoint.at(folder).chat_templates().get("default", "")


def pooling_mode(folder: Path) -> str | None:
    """Return the embedding pooling that a checkpoint's sentence-transformers files name, if they name one."""
    try:
        mode = read_pooling(Checkpoint.at(folder), "generate")
    except UnconvertibleError as error:
        # The transformers backend pools in Corral's own code, so llama.cpp is not what lacks the mode.
        cause = (
            f"Corral has no pooling mode {error.mode!r}" if isinstance(error, UnknownPoolingError) else error
        )
        raise ModelError(f"{folder} cannot embed here: {cause}; use an external backend.") from None
    return mode.name.lower() if mode else None


def quantization_method(checkpoint: Checkpoint) -> str | None:
    """Return how a checkpoint's weights are quantized, such as "gptq", or None if they are not."""
    match checkpoint.settings(CONFIG):
        case {"quantization_config": {"quant_method": str(method)}}:
            return method
    return "gptq" if checkpoint.has(AUTOGPTQ_CONFIG) else None


def count_weights(path: Path) -> int:
    """Return the number of values in the safetensors beside the config.json at `path`."""
    files = model_parts(path)[1:]
    if not files:
        raise ModelError(f"{path.parent} has no safetensors files; save the model with save_pretrained.")
    return sum(map(_count_in_file, files))


def _count_in_file(path: Path) -> int:
    try:
        with safe_open(path, "numpy") as file:
            return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path} is truncated or damaged ({error}); download it again.") from error
