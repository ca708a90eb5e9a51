"""Reads config.json: which architecture a checkpoint is, and its sizes."""

from typing import Annotated, Any

import msgspec

from corral.catalog.convert.architectures import ARCHITECTURES, Architecture
from corral.catalog.convert.checkpoint import Checkpoint, UnconvertibleError

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]


class _Class(msgspec.Struct):
    architectures: Annotated[list[str], msgspec.Meta(min_length=1)]
    id2label: dict[str, Any] | None = None


class Config(msgspec.Struct):
    """The names and defaults are transformers'. A size that is left at 0 follows from the others."""

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    intermediate_size: Size = 0
    num_key_value_heads: Size = 0
    head_dim: Size = 0
    type_vocab_size: Size = 2
    rms_norm_eps: float = 1e-6
    layer_norm_eps: float = 1e-12
    tie_word_embeddings: bool = False
    is_decoder: bool = False
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}

    def __post_init__(self) -> None:
        self.intermediate_size = self.intermediate_size or 4 * self.hidden_size
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads

    def sizes(self) -> dict[str, int]:
        return {
            "vocabulary": self.vocab_size,
            "positions": self.max_position_embeddings,
            "segments": self.type_vocab_size,
            "width": self.hidden_size,
            "fused": 3 * self.hidden_size,
            "inner": self.intermediate_size,
            "head": self.head_dim,
            "queries": self.head_dim * self.num_attention_heads,
            "keys": self.head_dim * self.num_key_value_heads,
            "scores": 1,
        }


def read_config(checkpoint: Checkpoint) -> tuple[Architecture, Config]:
    declared = checkpoint.read("config.json", _Class)
    name = declared.architectures[0]
    if name not in ARCHITECTURES:
        raise UnconvertibleError(f"its architecture, {name}, is not one of {', '.join(ARCHITECTURES)}")
    architecture = ARCHITECTURES[name]

    values = checkpoint.settings("config.json")
    if "quantization_config" in values:
        raise UnconvertibleError("its weights are already quantized (quantization_config in config.json)")
    if "auto_map" in values:
        raise UnconvertibleError("it runs code of its own (auto_map in config.json)")
    if architecture.task == "rerank" and len(declared.id2label or ()) > 1:
        raise UnconvertibleError("it is a classifier with several labels, not a reranker with one score")
    for key, accepted in architecture.accepted.items():
        if key in values and values[key] not in accepted:
            raise UnconvertibleError(f"llama.cpp cannot follow {key}={values[key]!r} in config.json")

    renamed = {architecture.aliases.get(key, key): value for key, value in values.items()}
    return architecture, checkpoint.parse("config.json", {**architecture.defaults, **renamed}, Config)
