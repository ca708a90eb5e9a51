"""A model without its weights, which tells in a few milliseconds what loading it would take."""

from collections.abc import Sequence
from pathlib import Path

import llama_cpp

from corral.core.settings import Settings
from corral.core.settings.overrides import Value
from corral.llama import header, library, overrides, params
from corral.llama.devices import Device
from corral.llama.log_parsing import Footprint
from corral.llama.shape import ContextSize
from corral.llama.structure import ModelBase


class UnallocatedModel(ModelBase):
    def __init__(self, path: Path, settings: Settings, gpus: Sequence[Device] = ()) -> None:
        file = header.read(path)
        self.vocab_size = file.vocab_size
        metadata = overrides.resolve_overrides(path, settings)
        # Building the tokenizer would take most of the time, and only its size matters here.
        mute: dict[str, Value] = {
            "tokenizer.ggml.model": "none",
            f"{file.architecture}.vocab_size": file.vocab_size,
        }
        placement = params.Placement(mapped=False, gpus=gpus, gpu_layers=-1)
        loading = params.for_model(settings, placement, metadata | mute if file.vocab_size else metadata)
        loading.no_alloc = True
        super().__init__(path, settings, metadata, loading)

    def footprint(self, shape: ContextSize) -> Footprint:
        """With every layer on the GPUs, if there are any."""
        with library.transcript() as said:
            llama_cpp.llama_free(self.new_context(shape))
        return Footprint.from_log("".join(said), shape.sequences)
