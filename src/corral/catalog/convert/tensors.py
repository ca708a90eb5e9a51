"""Matches a checkpoint's tensors to llama.cpp's, and encodes them one at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quant_shape_to_byte_shape, quantize
from gguf.utility import LocalTensor
from numpy.typing import NDArray

from corral.catalog.convert.architectures import Architecture, Layout, Weight
from corral.catalog.convert.checkpoint import FLOAT_TYPES, UnconvertibleError, map_tensor, widen
from corral.catalog.convert.config import Config

_SLICE_WEIGHTS = 1 << 20
_Q8_BLOCK = GGML_QUANT_SIZES[GGMLQuantizationType.Q8_0][0]
_F16_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class Tensor:
    """A tensor of the GGUF file. Nothing is read until `encode`."""

    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    load: Callable[[], NDArray[Any]]

    @property
    def size_bytes(self) -> int:
        return math.prod(quant_shape_to_byte_shape(self.shape, self.type))

    def encode(self) -> NDArray[np.uint8]:
        """Works in slices, so that the whole tensor is never in memory at full precision."""
        rows = self.load().reshape(-1, self.shape[-1])
        encoded = np.empty(quant_shape_to_byte_shape(rows.shape, self.type), np.uint8)
        step = max(1, _SLICE_WEIGHTS // self.shape[-1])
        for start in range(0, len(rows), step):
            values = np.ascontiguousarray(widen(rows[start : start + step]))
            if not np.abs(values).max() <= _F16_MAX:  # Written so that NaN fails too.
                raise UnconvertibleError(f"its tensor {self.name} holds NaN or values too large for F16")
            encoded[start : start + step] = quantize(values, self.type).view(np.uint8)
        return encoded


def plan_tensors(
    stored: dict[str, LocalTensor],
    architecture: Architecture,
    config: Config,
    quant: GGMLQuantizationType,
    *,
    generates: bool,
) -> list[Tensor]:
    """Accounts for every tensor on both sides: one that is missing, misshapen or unexpected is refused."""
    unclaimed = {name.removeprefix(architecture.prefix): tensor for name, tensor in stored.items()}
    weights = list(architecture.weights)
    embedding = next(weight for weight in weights if weight.target == "token_embd")
    output = replace(embedding, source="lm_head", target="output")
    if generates and not (config.tie_word_embeddings and _repeats(unclaimed, embedding, output)):
        weights.append(output)
    else:
        unclaimed.pop(f"{output.source}.weight", None)

    planned = []
    for weight, source, target in _expand(weights, config.num_hidden_layers):
        shape = tuple(config.sizes()[dimension] for dimension in weight.shape.split())
        parts = {"weight": shape}
        if weight.bias and f"{source}.bias" in unclaimed:
            parts["bias"] = shape[:1]
        for part, part_shape in parts.items():
            stored_shape = part_shape[::-1] if weight.layout == "transposed" else part_shape
            tensor = _claim(unclaimed, f"{source}.{part}", stored_shape)
            load = partial(_arrange, tensor, weight.layout, config.head_dim)
            planned.append(Tensor(f"{target}.{part}", part_shape, _type(weight, part_shape, quant), load))

    if strays := [name for name in unclaimed if not name.endswith(architecture.ignored)]:
        raise UnconvertibleError(f"llama.cpp's {architecture.name} has no place for its tensor {strays[0]}")
    return planned


def _repeats(stored: dict[str, LocalTensor], embedding: Weight, output: Weight) -> bool:
    """transformers keeps an output layer that is said to be tied but differs from the embedding."""
    first, second = (stored.get(f"{weight.source}.weight") for weight in (embedding, output))
    return not first or not second or first.mmap_bytes().data == second.mmap_bytes().data


def _expand(weights: list[Weight], layer_count: int) -> Iterator[tuple[Weight, str, str]]:
    """Layer by layer, the order in which llama.cpp reads them."""
    yield from ((weight, weight.source, weight.target) for weight in weights if "{}" not in weight.source)
    for layer in range(layer_count):
        for weight in weights:
            if "{}" in weight.source:
                yield weight, weight.source.format(layer), weight.target.format(layer)


def _claim(unclaimed: dict[str, LocalTensor], name: str, shape: tuple[int, ...]) -> LocalTensor:
    if name not in unclaimed:
        raise UnconvertibleError(f"its tensor {name} is missing")
    tensor = unclaimed.pop(name)
    if tensor.dtype not in FLOAT_TYPES:
        raise UnconvertibleError(f"its tensor {name} is {tensor.dtype}, not one of {', '.join(FLOAT_TYPES)}")
    if tensor.shape != shape:
        raise UnconvertibleError(f"its tensor {name} has the shape {tensor.shape}, not {shape}")
    return tensor


def _arrange(tensor: LocalTensor, layout: Layout, head_size: int) -> NDArray[Any]:
    values = map_tensor(tensor)
    if layout == "transposed":
        return values.T
    if layout == "rotary":
        # transformers rotates row i of a head with row i + half; llama.cpp's Llama rotates neighbours.
        return values[np.arange(len(values)).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()]
    return values


def _type(weight: Weight, shape: tuple[int, ...], quant: GGMLQuantizationType) -> GGMLQuantizationType:
    if len(shape) == 1:
        return GGMLQuantizationType.F32
    if weight.precision:
        return GGMLQuantizationType[weight.precision]
    return GGMLQuantizationType.F16 if shape[-1] % _Q8_BLOCK else quant
