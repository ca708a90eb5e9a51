"""LoRA adapters. A model loads them once, and each of its contexts applies them at scales of its own."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import llama_cpp

from corral.config.model import Settings
from corral.llama import library


@dataclass(frozen=True)
class Adapter:
    """A loaded LoRA adapter, with the scale that applies unless a request gives another."""

    path: Path
    scale: float
    handle: llama_cpp.llama_adapter_lora_p


def load(model: llama_cpp.llama_model_p, settings: Settings) -> list[Adapter]:
    """Load every adapter that the settings name."""
    return [Adapter(path, scale, _open(model, path)) for path, scale in settings.adapters]


def _open(model: llama_cpp.llama_model_p, path: Path) -> llama_cpp.llama_adapter_lora_p:
    handle: llama_cpp.llama_adapter_lora_p | None = llama_cpp.llama_adapter_lora_init(
        model, os.fsencode(path)
    )
    if not handle:
        raise library.error(
            f"The adapter {path} cannot be applied", "It must be a GGUF LoRA that was made for this model."
        )
    return handle


def apply(context: llama_cpp.llama_context_p, adapters: list[Adapter], scales: Sequence[float] = ()) -> None:
    """Set the adapters of a context, at `scales` or, if that is empty, at their default scales."""
    if count := len(adapters):
        handles = (llama_cpp.llama_adapter_lora_p_ctypes * count)(*(one.handle for one in adapters))  # type: ignore[misc]
        values = (ctypes.c_float * count)(*(scales or (adapter.scale for adapter in adapters)))
        llama_cpp.llama_set_adapters_lora(context, handles, count, values)
