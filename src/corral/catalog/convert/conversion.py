"""One conversion: gathers the keys and tensors of a checkpoint, and writes the GGUF file."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFValueType, GGUFWriter, LlamaFileType

from corral.catalog.convert.checkpoint import Checkpoint, Metadata, UnconvertibleError
from corral.catalog.convert.config import read_config
from corral.catalog.convert.pooling import read_pooling
from corral.catalog.convert.rope import read_rope
from corral.catalog.convert.tensors import Tensor, plan_tensors
from corral.catalog.convert.vocabulary import vocabulary_metadata
from corral.catalog.filenames import choose_label
from corral.core.errors import ModelError

_QUANTS = ("Q8_0", "F16")


class Conversion:
    """Making one reads only the small files, so most refusals come before any weights are downloaded."""

    def __init__(self, checkpoint: Checkpoint, quant: str | None) -> None:
        self._checkpoint = checkpoint
        with self._refusals():
            self._architecture, self._config = read_config(checkpoint)
            self.default_quant = self._architecture.default_quant
            self.quant = choose_label(checkpoint.source, _QUANTS, quant, self.default_quant)
            self._rope = read_rope(checkpoint, self._architecture, self._config)
            self._pooling = read_pooling(checkpoint, self._architecture.task)
            self._vocabulary = vocabulary_metadata(checkpoint, self._config.vocab_size)

    def write(self, path: Path, report: Callable[[int, int], None]) -> None:
        """Calls `report` with the bytes of weights written and their total."""
        with self._refusals(), contextlib.closing(GGUFWriter(path, self._architecture.name)) as writer:
            tensors = self._tensors()
            total_bytes, done_bytes = sum(tensor.size_bytes for tensor in tensors), 0
            report(done_bytes, total_bytes)
            self._write_header(writer, tensors)
            for tensor in tensors:
                writer.write_tensor_data(tensor.encode())
                done_bytes += tensor.size_bytes
                report(done_bytes, total_bytes)

    def _tensors(self) -> list[Tensor]:
        stored, quant = self._checkpoint.tensors(), GGMLQuantizationType[self.quant]
        tensors = plan_tensors(stored, self._architecture, self._config, quant, generates=not self._pooling)
        if (divisors := self._rope.frequency_divisors) is not None:
            tensors.append(
                Tensor("rope_freqs.weight", divisors.shape, GGMLQuantizationType.F32, divisors.copy)
            )
        return tensors

    def _metadata(self) -> Metadata:
        # No general.name: llama.cpp changes how it tokenises when it finds certain words there.
        return {
            "general.file_type": int(LlamaFileType[f"MOSTLY_{self.quant}"]),
            "general.quantization_version": GGML_QUANT_VERSION,
            **{key: getattr(self._config, field) for key, field in self._architecture.keys.items()},
            **({"{arch}.pooling_type": int(self._pooling)} if self._pooling else {}),
            **self._rope.metadata,
            **self._vocabulary,
        }

    def _write_header(self, writer: GGUFWriter, tensors: list[Tensor]) -> None:
        for key, value in self._metadata().items():
            # gguf takes an int for signed, and llama.cpp refuses a signed count or id.
            kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            writer.add_key_value(key.replace("{arch}", self._architecture.name), value, kind)
        for tensor in tensors:
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.size_bytes, tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except UnconvertibleError as error:
            source = self._checkpoint.source
            raise ModelError(
                f"{source} cannot be converted: {error}; use a GGUF version of it, or try {source}:safetensors."
            ) from error
