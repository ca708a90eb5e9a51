"""Carries over a model's rotary position settings, with the scaling that stretches its window."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from corral.catalog.convert.architectures import Architecture
from corral.catalog.convert.checkpoint import Checkpoint, Metadata, UnconvertibleError
from corral.catalog.convert.config import Config, Size

Positive = Annotated[float, msgspec.Meta(gt=0)]

# llama.cpp reads no GGUF key for these, and always behaves as if they had these values.
_FIXED = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1}
# Published configs carry this one, and transformers does not read it either.
_UNUSED = ("finetuned",)


class _Settings(msgspec.Struct):
    rope_type: str
    rope_theta: Positive
    original_max_position_embeddings: Size
    factor: Positive | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0


@dataclass(frozen=True)
class Rope:
    metadata: Metadata
    frequency_divisors: NDArray[np.float32] | None = None


def read_rope(checkpoint: Checkpoint, architecture: Architecture, config: Config) -> Rope:
    if not architecture.rope_types:
        return Rope({})
    settings = _read_settings(checkpoint, architecture, config)
    metadata: Metadata = {"{arch}.rope.freq_base": settings.rope_theta}
    if settings.rope_type == "default":
        return Rope(metadata)
    if settings.factor is None:
        raise UnconvertibleError(f"its {settings.rope_type} RoPE scaling has no factor")
    if settings.rope_type == "llama3":
        return Rope(metadata, _llama3_divisors(settings, settings.factor, config.head_dim))
    metadata["{arch}.rope.scaling.type"] = settings.rope_type
    metadata["{arch}.rope.scaling.factor"] = settings.factor
    if settings.rope_type == "yarn":
        original = settings.original_max_position_embeddings
        metadata["{arch}.rope.scaling.original_context_length"] = original
        # Qwen's instructions add YaRN to a config but leave its max_position_embeddings unstretched.
        stretched = int(original * settings.factor)
        metadata["{arch}.context_length"] = max(config.max_position_embeddings, stretched)
    return Rope(metadata)


def _read_settings(checkpoint: Checkpoint, architecture: Architecture, config: Config) -> _Settings:
    # transformers 5 renamed rope_scaling to rope_parameters, and moved rope_theta into it.
    given = config.rope_scaling or config.rope_parameters
    values: dict[str, Any] = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.rope_theta,
        "original_max_position_embeddings": config.max_position_embeddings,
        **{key: value for key, value in given.items() if value is not None and key not in ("type", *_UNUSED)},
    }
    if values["rope_type"] not in architecture.rope_types:
        raise UnconvertibleError(
            f"llama.cpp has no {values['rope_type']} RoPE scaling for {architecture.name}"
        )
    for key, value in values.items():
        if key not in _Settings.__struct_fields__ and _FIXED.get(key) != value:
            raise UnconvertibleError(f"llama.cpp cannot follow the RoPE setting {key}={value!r}")
    return checkpoint.parse("config.json", values, _Settings)


def _llama3_divisors(settings: _Settings, factor: float, head_size: int) -> NDArray[np.float32]:
    """Fast rotations stay as they are, slow ones are slowed by the factor, and those between are blended."""
    radians_per_token = settings.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
    turns = settings.original_max_position_embeddings * radians_per_token / (2 * np.pi)
    speed = np.interp(turns, [settings.low_freq_factor, settings.high_freq_factor], [1 / factor, 1])
    return np.asarray(1 / speed, dtype=np.float32)
