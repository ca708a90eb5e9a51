"""LoRA adapters. They belong to a model, and each context applies them at scales of its own."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import llama_cpp

from corral.config.model import Settings
from corral.config.options import Options
from corral.core.errors import InvalidRequestError, ModelError
from corral.llama import library


@dataclass(frozen=True)
class Adapter:
    path: Path
    scale: float
    handle: llama_cpp.llama_adapter_lora_p


def load(model: llama_cpp.llama_model_p, settings: Settings) -> list[Adapter]:
    return [Adapter(path, scale, _open(model, path)) for path, scale in settings.adapters]


def _open(model: llama_cpp.llama_model_p, path: Path) -> llama_cpp.llama_adapter_lora_p:
    handle: llama_cpp.llama_adapter_lora_p | None = llama_cpp.llama_adapter_lora_init(
        model, os.fsencode(path)
    )
    if not handle:
        raise ModelError(
            f"The adapter {path} cannot be applied ({library.take_error()}). "
            "It must be a GGUF LoRA that was made for this model."
        )
    return handle


def apply(context: llama_cpp.llama_context_p, adapters: list[Adapter], scales: Sequence[float] = ()) -> None:
    if count := len(adapters):
        handles = (llama_cpp.llama_adapter_lora_p_ctypes * count)(*(one.handle for one in adapters))  # type: ignore[misc]
        values = (ctypes.c_float * count)(*(scales or (adapter.scale for adapter in adapters)))
        llama_cpp.llama_set_adapters_lora(context, handles, count, values)


def scales_for(options: Options, adapters: list[Adapter]) -> tuple[float, ...]:
    """What `apply` needs for a request."""
    asked = {one.id: one.scale for one in options.adapters}
    if asked and max(asked) >= len(adapters):
        raise InvalidRequestError(
            f"There is no adapter {max(asked)}: the model was loaded with {len(adapters)}, counted from 0. See --lora."
        )
    scales = tuple(float(asked.get(index, 0)) for index in range(len(adapters)))
    return scales if asked and scales != tuple(adapter.scale for adapter in adapters) else ()
