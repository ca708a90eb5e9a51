"""Converts one checkpoint: matches its tensors to llama.cpp's, and writes them to a GGUF file one at a time."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGML_QUANT_VERSION,
    GGMLQuantizationType,
    GGUFValueType,
    GGUFWriter,
    LlamaFileType,
    quant_shape_to_byte_shape,
    quantize,
)
from gguf.utility import LocalTensor
from numpy.typing import NDArray

from corral.catalog.convert.architectures import PADDING_ROWS, Architecture, Layout, Weight
from corral.catalog.convert.checkpoint import (
    FLOAT_TYPES,
    Checkpoint,
    Metadata,
    UnconvertibleError,
    map_tensor,
    to_float32,
)
from corral.catalog.convert.config import Config, read_config, read_embedding_prompts, read_pooling, read_rope
from corral.catalog.convert.tokenizer import UNIGRAM, vocabulary_metadata
from corral.catalog.labels import choose_label
from corral.catalog.weights import sampling
from corral.core.errors import ModelError

_SLICE_WEIGHTS = 1 << 20
_Q8_BLOCK = GGML_QUANT_SIZES[GGMLQuantizationType.Q8_0][0]
_F16_MAX = float(np.finfo(np.float16).max)

_QUANTS = ("Q8_0", "F16")


@dataclass(frozen=True)
class _Tensor:
    """One tensor of the GGUF file. Its weights are not read until `encode`."""

    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    load: Callable[[], NDArray[Any]]

    @property
    def size_bytes(self) -> int:
        return math.prod(quant_shape_to_byte_shape(self.shape, self.type))

    def encode(self) -> NDArray[np.uint8]:
        """Return the tensor's quantized bytes. It works in slices, so the whole tensor is never held as float32."""
        rows = self.load().reshape(-1, self.shape[-1])
        encoded = np.empty(quant_shape_to_byte_shape(rows.shape, self.type), np.uint8)
        step = max(1, _SLICE_WEIGHTS // self.shape[-1])
        for start in range(0, len(rows), step):
            values = np.ascontiguousarray(to_float32(rows[start : start + step]))
            if not np.abs(values).max() <= _F16_MAX:  # Written so that NaN fails too.
                raise UnconvertibleError(f"its tensor {self.name} holds NaN or values too large for F16")
            encoded[start : start + step] = quantize(values, self.type).view(np.uint8)
        return encoded


class Conversion:
    """The conversion of one checkpoint to one quant, which is Q8_0 or F16.

    The constructor reads only the settings files, so most refusals come before any weights are downloaded. A
    refusal is a `ModelError` that gives the reason.
    """

    def __init__(self, checkpoint: Checkpoint, quant: str | None) -> None:
        self._checkpoint = checkpoint
        with self._explaining_refusals():
            self._architecture, self._config = read_config(checkpoint)
            self.default_quant = self._architecture.default_quant
            self.quant = choose_label(checkpoint.source, _QUANTS, quant, self.default_quant)
            self._rope = read_rope(checkpoint, self._architecture, self._config)
            self._pooling = read_pooling(checkpoint, self._architecture.task)
            self._vocabulary = vocabulary_metadata(checkpoint, self._config.vocab_size)
            if self._vocabulary["tokenizer.ggml.model"] == UNIGRAM:
                self._check_unigram_suits_model()

    def _check_unigram_suits_model(self) -> None:
        if not self._pooling:
            raise UnconvertibleError("llama.cpp cannot generate text with its Unigram tokenizer")
        if self._architecture.task == "rerank" and self._config.type_vocab_size > 1:
            raise UnconvertibleError("it is a reranker with token types and a Unigram tokenizer")

    def write(self, path: Path, report: Callable[[int, int], None]) -> None:
        """Write the GGUF file, calling `report` with the bytes of weights written so far and their total."""
        with (
            self._explaining_refusals(),
            contextlib.closing(GGUFWriter(path, self._architecture.name)) as writer,
        ):
            tensors = self._tensors()
            total_bytes, done_bytes = sum(tensor.size_bytes for tensor in tensors), 0
            report(done_bytes, total_bytes)
            self._write_header(writer, tensors)
            for tensor in tensors:
                writer.write_tensor_data(tensor.encode())
                done_bytes += tensor.size_bytes
                report(done_bytes, total_bytes)

    def _tensors(self) -> list[_Tensor]:
        stored, quant = self._checkpoint.tensors(), GGMLQuantizationType[self.quant]
        tensors = _plan_tensors(stored, self._architecture, self._config, quant, generates=not self._pooling)
        if (divisors := self._rope.frequency_divisors) is not None:
            tensors.append(
                _Tensor("rope_freqs.weight", divisors.shape, GGMLQuantizationType.F32, divisors.copy)
            )
        return tensors

    def _metadata(self) -> Metadata:
        # general.name is left out, since llama.cpp tokenizes differently when it finds certain words there.
        return {
            "general.file_type": int(LlamaFileType[f"MOSTLY_{self.quant}"]),
            "general.quantization_version": GGML_QUANT_VERSION,
            **{key: getattr(self._config, field) for key, field in self._architecture.keys.items()},
            **({"{arch}.pooling_type": int(self._pooling)} if self._pooling else {}),
            **sampling.to_metadata(self._checkpoint.settings(sampling.GENERATION_CONFIG)),
            **{f"corral.{name}": text for name, text in read_embedding_prompts(self._checkpoint).items()},
            **self._rope.metadata,
            **self._vocabulary,
        }

    def _write_header(self, writer: GGUFWriter, tensors: list[_Tensor]) -> None:
        for key, value in self._metadata().items():
            # gguf would write an int as signed, and llama.cpp refuses a signed count or id.
            is_unsigned = type(value) is int and not key.startswith(sampling.GGUF_PREFIX)
            kind = GGUFValueType.UINT32 if is_unsigned else GGUFValueType.get_type(value)
            if isinstance(value, bytes):
                kind = GGUFValueType.ARRAY
            writer.add_key_value(key.replace("{arch}", self._architecture.name), value, kind)
        for tensor in tensors:
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.size_bytes, tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    @contextlib.contextmanager
    def _explaining_refusals(self) -> Iterator[None]:
        try:
            yield
        except UnconvertibleError as error:
            source = self._checkpoint.source
            remedy = f"use a GGUF version of it, or try {source}:safetensors"
            if not self._checkpoint.kind():
                remedy = "it is no decoder, text encoder or reranker, so choose another with `corral search`"
            raise ModelError(f"{source} cannot be converted: {error}; {remedy}.") from error


def _plan_tensors(
    stored: dict[str, LocalTensor],
    architecture: Architecture,
    config: Config,
    quant: GGMLQuantizationType,
    *,
    generates: bool,
) -> list[_Tensor]:
    """Match the stored tensors to the architecture's. One that is missing, misshapen or unexpected is refused."""
    unclaimed = {name.removeprefix(architecture.prefix): tensor for name, tensor in stored.items()}
    weights = list(architecture.weights)
    embedding = next(weight for weight in weights if weight.target == "token_embd")
    output = replace(embedding, source="lm_head", target="output")
    if generates and not (config.tie_word_embeddings and _is_tied(unclaimed, embedding, output)):
        weights.append(output)
    else:
        unclaimed.pop(f"{output.source}.weight", None)

    planned = []
    for weight, source, target in _expand_layers(weights, config.num_hidden_layers):
        shape = tuple(config.sizes()[dimension] for dimension in weight.shape.split())
        parts = {"weight": shape}
        if weight.bias and f"{source}.bias" in unclaimed:
            parts["bias"] = shape[:1]
        for part, part_shape in parts.items():
            stored_shape = part_shape[::-1] if weight.layout == "transposed" else part_shape
            if weight.layout == "unpadded":
                stored_shape = (shape[0] + PADDING_ROWS, *shape[1:])
            tensor = _claim(unclaimed, f"{source}.{part}", stored_shape)
            load = partial(_arrange, tensor, weight.layout, config.head_dim)
            planned.append(
                _Tensor(f"{target}.{part}", part_shape, _tensor_type(weight, part_shape, quant), load)
            )

    if unexpected := [name for name in unclaimed if not name.endswith(architecture.ignored)]:
        raise UnconvertibleError(
            f"llama.cpp's {architecture.name} has no place for its tensor {unexpected[0]}"
        )
    return planned


def _is_tied(stored: dict[str, LocalTensor], embedding: Weight, output: Weight) -> bool:
    """Return whether the output layer is absent or equals the embedding.

    A config may call the two tied although they differ, and transformers then keeps both.
    """
    first, second = (stored.get(f"{weight.source}.weight") for weight in (embedding, output))
    return not first or not second or first.mmap_bytes().data == second.mmap_bytes().data


def _expand_layers(weights: list[Weight], layer_count: int) -> Iterator[tuple[Weight, str, str]]:
    """Yield each weight with its source and target names, layer by layer, in the order that llama.cpp reads."""
    yield from ((weight, weight.source, weight.target) for weight in weights if "{}" not in weight.source)
    for layer in range(layer_count):
        for weight in weights:
            if "{}" in weight.source:
                yield weight, weight.source.format(layer), weight.target.format(layer)


def _claim(unclaimed: dict[str, LocalTensor], name: str, shape: tuple[int, ...]) -> LocalTensor:
    """Remove a tensor from `unclaimed` and return it, after checking its type and shape."""
    if name not in unclaimed:
        raise UnconvertibleError(f"its tensor {name} is missing")
    tensor = unclaimed.pop(name)
    if tensor.dtype not in FLOAT_TYPES:
        raise UnconvertibleError(f"its tensor {name} is {tensor.dtype}, not one of {', '.join(FLOAT_TYPES)}")
    if tensor.shape != shape:
        raise UnconvertibleError(f"its tensor {name} has the shape {tensor.shape}, not {shape}")
    return tensor


def _arrange(tensor: LocalTensor, layout: Layout, head_size: int) -> NDArray[Any]:
    """Return a tensor's values in the layout that llama.cpp expects."""
    values = map_tensor(tensor)
    if layout == "transposed":
        return values.T
    if layout == "unpadded":
        return values[PADDING_ROWS:]
    if layout == "rotary":
        # transformers rotates row i of a head with row i + half; llama.cpp's Llama rotates neighbors.
        return values[np.arange(len(values)).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()]
    return values


def _tensor_type(weight: Weight, shape: tuple[int, ...], quant: GGMLQuantizationType) -> GGMLQuantizationType:
    """Choose a tensor's type. Vectors stay F32, and rows that are not whole Q8_0 blocks fall back to F16."""
    if len(shape) == 1:
        return GGMLQuantizationType.F32
    if weight.precision:
        return GGMLQuantizationType[weight.precision]
    return GGMLQuantizationType.F16 if shape[-1] % _Q8_BLOCK else quant
