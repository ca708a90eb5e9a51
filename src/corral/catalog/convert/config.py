"""Reads a checkpoint's configuration for conversion: its architecture, its sizes, its pooling and its RoPE."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from gguf import PoolingType
from numpy.typing import NDArray

from corral.catalog.convert.architectures import ARCHITECTURES, PADDING_ROWS, Architecture
from corral.catalog.convert.checkpoint import Checkpoint, Metadata, UnconvertibleError

Size = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

# sentence-transformers has spelled each mode in two ways.
_POOLING_MODES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}

# llama.cpp reads no GGUF key for these, and always behaves as if they had these values.
_FIXED_ROPE_SETTINGS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1}
# Published configs carry this key, which transformers does not read either.
_IGNORED_ROPE_KEYS = ("finetuned",)


class _ModelClass(msgspec.Struct):
    architectures: Annotated[list[str], msgspec.Meta(min_length=1)]
    id2label: dict[str, Any] | None = None


class Config(msgspec.Struct):
    """The hyperparameters in config.json, with transformers' names and defaults. A size of 0 is derived."""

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
        """Return the value of each dimension that a `Weight.shape` may name."""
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
    """Return a checkpoint's architecture and hyperparameters. Raises `UnconvertibleError` if unsupported."""
    declared = checkpoint.read("config.json", _ModelClass)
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
    config = checkpoint.parse("config.json", {**architecture.defaults, **renamed}, Config)
    if any(weight.layout == "unpadded" for weight in architecture.weights):
        config.max_position_embeddings -= PADDING_ROWS
    return architecture, config


class UnknownPoolingError(UnconvertibleError):
    """A checkpoint asks for a pooling mode other than mean, CLS or last token."""

    def __init__(self, mode: str) -> None:
        super().__init__(f"llama.cpp has no pooling mode {mode!r}")
        self.mode = mode


class _Module(msgspec.Struct):
    """One item of sentence-transformers' modules.json."""

    type: str
    path: str


def read_pooling(checkpoint: Checkpoint, task: str) -> PoolingType | None:
    """Return the embedding pooling that the sentence-transformers files give, or None if the model generates."""
    modules = checkpoint.read("modules.json", list[_Module]) if checkpoint.has("modules.json") else []
    paths = {module.type.rpartition(".")[2]: module.path for module in modules}
    if unknown := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise UnconvertibleError(f"it uses sentence-transformers' {min(unknown)} module")
    if task == "rerank":
        return PoolingType.RANK
    if "Pooling" not in paths:
        # The mean is what sentence-transformers gives an encoder that does not say.
        return PoolingType.MEAN if task == "embed" else None

    settings = checkpoint.read(f"{paths['Pooling']}/config.json", dict[str, Any])
    flag = "pooling_mode_"
    flagged = [key.removeprefix(flag) for key, on in settings.items() if key.startswith(flag) and on]
    named = settings.get("pooling_mode") or flagged
    mode = "+".join(map(str, named)) if isinstance(named, list) else str(named)
    if mode not in _POOLING_MODES:
        raise UnknownPoolingError(mode)
    return _POOLING_MODES[mode]


class _Prompts(msgspec.Struct):
    """The part of config_sentence_transformers.json that names what goes before each kind of text."""

    prompts: dict[str, str | None] = {}


def read_embedding_prompts(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the settings `query_prompt` and `document_prompt`, where the sentence-transformers files give them."""
    file = "config_sentence_transformers.json"
    named = checkpoint.parse(file, checkpoint.settings(file), _Prompts).prompts
    if checkpoint.settings("1_Pooling/config.json").get("include_prompt") is False:
        return {}  # llama.cpp cannot leave a prompt's tokens out of the pooling.
    document = named.get("document") or named.get("passage") or named.get("corpus")
    prompts = {"query_prompt": named.get("query"), "document_prompt": document}
    return {setting: prompt for setting, prompt in prompts.items() if prompt}


class _RopeSettings(msgspec.Struct):
    rope_type: str
    rope_theta: Positive
    original_max_position_embeddings: Size
    factor: Positive | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0


@dataclass(frozen=True)
class Rope:
    """A model's rotary position settings, with any scaling that extends its context length, in GGUF's terms."""

    metadata: Metadata
    frequency_divisors: NDArray[np.float32] | None = None
    """Llama 3's scaling, which GGUF stores as the tensor `rope_freqs` and not as keys."""


def read_rope(checkpoint: Checkpoint, architecture: Architecture, config: Config) -> Rope:
    """Translate a checkpoint's RoPE settings. Raises `UnconvertibleError` for those that llama.cpp lacks."""
    if not architecture.rope_types:
        return Rope({})
    settings = _read_rope_settings(checkpoint, architecture, config)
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


def _read_rope_settings(checkpoint: Checkpoint, architecture: Architecture, config: Config) -> _RopeSettings:
    # transformers 5 renamed rope_scaling to rope_parameters, and moved rope_theta into it.
    given = config.rope_scaling or config.rope_parameters
    values: dict[str, Any] = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.rope_theta,
        "original_max_position_embeddings": config.max_position_embeddings,
        **{
            key: value
            for key, value in given.items()
            if value is not None and key not in ("type", *_IGNORED_ROPE_KEYS)
        },
    }
    if values["rope_type"] not in architecture.rope_types:
        raise UnconvertibleError(
            f"llama.cpp has no {values['rope_type']} RoPE scaling for {architecture.name}"
        )
    for key, value in values.items():
        if key not in _RopeSettings.__struct_fields__ and _FIXED_ROPE_SETTINGS.get(key) != value:
            raise UnconvertibleError(f"llama.cpp cannot follow the RoPE setting {key}={value!r}")
    return checkpoint.parse("config.json", values, _RopeSettings)


def _llama3_divisors(settings: _RopeSettings, factor: float, head_size: int) -> NDArray[np.float32]:
    """Return the divisor of each RoPE frequency under Llama 3's scaling.

    Fast rotations are unchanged, slow ones are divided by the factor, and those between are interpolated.
    """
    radians_per_token = settings.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
    rotations = settings.original_max_position_embeddings * radians_per_token / (2 * np.pi)
    speed = np.interp(rotations, [settings.low_freq_factor, settings.high_freq_factor], [1 / factor, 1])
    return np.asarray(1 / speed, dtype=np.float32)
