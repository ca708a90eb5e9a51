"""Summarizes a model from its headers, and caches the summaries on disk between runs.

The field names of the structs here are the keys of the cache file.
"""

import contextlib
import os
import threading
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from corral.catalog.filenames import model_parts
from corral.catalog.weights.header import Header, read_model_headers
from corral.catalog.weights.sampling import SamplingDefaults, from_metadata
from corral.config.backends import CONFIG
from corral.core.files import Stamp, atomic_write, stamp
from corral.core.model_info import Kind

# The signs of a GGUF file that Ollama rewrites while loading it, and that stock llama.cpp fails on or misreads.
# They are those that Ollama's `llama/compat` looks for. A file of the same architecture from llama.cpp's own
# converter has none of them.
_OLLAMA_ARCHITECTURES = (
    "gptoss",
    "qwen25vl",
    "olmo3",
    "glm4moelite",
    "glmocr",
    "deepseekocr",
    "nemotron_h_omni",
)
_OLLAMA_TENSOR_PREFIXES = ("v.", "mm.", "a.", "mtp.", "model.vision_tower.")
_OLLAMA_TENSORS = {
    "gemma3": ("dense.0.weight",),
    "laguna": ("blk.0.attn_g.weight",),
    "lfm2": ("output_norm.weight",),
    "nemotron_h_moe": ("blk.0.ffn_latent_in.weight", "blk.1.ffn_latent_in.weight"),
    "qwen3next": ("blk.0.ssm_dt",),
}
_OLLAMA_QWEN35_KEYS = (
    "vision.block_count",
    "image_token_id",
    "ssm.v_head_reordered",
    "rope.mrope_interleaved",
)
_OLLAMA_KEYS = {
    "gemma3": ("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base"),
    "laguna": ("rope.swa.dimension_count", "rope.swa.freq_base"),
    "mistral3": ("rope.scaling.beta_fast", "rope.scaling.mscale_all_dim", "rope.scaling_beta"),
    "qwen35": _OLLAMA_QWEN35_KEYS,
    "qwen35moe": _OLLAMA_QWEN35_KEYS,
}
_CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"
_LLAMA3_BOS = 128000

# Two values of llama.cpp's `llama_pooling_type`.
_NO_POOLING, _RANK_POOLING = 0, 4

# Increase this when the summary of an unchanged model would come out differently.
_CACHE_FORMAT = 3
_MAX_CACHED_MODELS = 20_000


class Summary(msgspec.Struct, frozen=True):
    """The facts about a model's weights that the catalog needs."""

    architecture: str
    parameters: int
    kind: Kind
    trained_context: int | None = None
    width: int | None = None
    """The embedding length, or hidden size."""
    file_type: int | None = None
    """A GGUF's `general.file_type`, which identifies its quantization."""
    precision: str | None = None
    """A checkpoint's quantization method or dtype, which it has instead of a file type."""
    abilities: frozenset[str] = frozenset()
    """Which of "tools" and "thinking" the model's own chat template mentions."""
    ollama_only: str | None = None
    """The evidence that the file needs Ollama's patched llama.cpp, as a phrase for an error message."""
    lacks_llama3_splitting: bool = False
    """Whether the file is a Llama 3 that does not name its pre-tokenizer."""
    sampling: SamplingDefaults = msgspec.field(default_factory=SamplingDefaults)
    """A GGUF's own sampling defaults. A checkpoint's are in a file of their own, and so are not cached here."""


def summarize(path: Path) -> Summary:
    """Summarize a GGUF model, or the checkpoint whose config.json is `path`. Raises `ModelError` if damaged."""
    return _summarize_checkpoint(path) if path.name == CONFIG else _summarize_gguf(path)


class CachedHeader(msgspec.Struct, frozen=True):
    """One model's entry in the header cache."""

    stamps: tuple[Stamp, ...]
    """The stamp of each part of the weights when the summary was made."""
    summary: Summary
    quantization: str | None
    """The quantization's name. It is cached because finding it imports the `gguf` package."""


class _CacheFile(msgspec.Struct):
    format: int
    models: dict[bytes, CachedHeader]


class HeaderCache:
    """Keeps each model's summary between runs, since one header can hold several megabytes of vocabulary.

    Only listings and descriptions use the cache, so losing its file costs nothing but time. It is
    thread-safe.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._models: dict[bytes, CachedHeader] | None = None
        self._unsaved = False
        self._lock = threading.Lock()

    def read(self, path: Path) -> CachedHeader:
        """Return a model's entry, and summarize the model anew if any of its parts has changed."""
        key, stamps = os.fsencode(path), tuple(map(stamp, model_parts(path)))
        with self._lock:
            if self._models is None:
                self._models = self._load()
            models = self._models
            if (known := models.get(key)) and known.stamps == stamps:
                return known
        summary = summarize(path)
        with self._lock:
            models[key] = CachedHeader(
                stamps, summary, summary.precision or _file_type_names().get(summary.file_type)
            )
            self._unsaved = True
            return models[key]

    def save(self) -> None:
        """Write the cache file if there are new entries. A failure to write is ignored."""
        with self._lock:
            if not (self._unsaved and self._models):
                return
            self._unsaved = False
            newest = dict(list(self._models.items())[-_MAX_CACHED_MODELS:])
        # The home may be read-only, and a damaged header may give a number too large for MessagePack.
        with contextlib.suppress(OSError, OverflowError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._file) as file:
                file.write(msgspec.msgpack.encode(_CacheFile(_CACHE_FORMAT, newest)))

    def _load(self) -> dict[bytes, CachedHeader]:
        try:
            saved = msgspec.msgpack.decode(self._file.read_bytes(), type=_CacheFile)
        except (OSError, ValueError):
            return {}
        return saved.models if saved.format == _CACHE_FORMAT else {}


@cache
def _file_type_names() -> dict[int | None, str]:
    from gguf import LlamaFileType  # Slow to import, and not needed to load a model.

    return {
        member.value: member.name.removeprefix("MOSTLY_").removeprefix("ALL_") for member in LlamaFileType
    }


def _summarize_gguf(path: Path) -> Summary:
    headers = read_model_headers(path)
    first = headers[0]
    architecture = str(first.metadata["general.architecture"])
    template = str(first.metadata.get("tokenizer.chat_template", ""))
    return Summary(
        architecture=architecture,
        parameters=sum(sum(header.tensors.values()) for header in headers),
        file_type=first.integer("general.file_type"),
        trained_context=first.integer(f"{architecture}.context_length"),
        width=first.integer(f"{architecture}.embedding_length"),
        kind=_kind(first),
        abilities=template_abilities(template),
        ollama_only=_ollama_only_evidence(first),
        lacks_llama3_splitting=_lacks_llama3_pre_tokenizer(first),
        sampling=from_metadata(first.metadata, path),
    )


def _summarize_checkpoint(path: Path) -> Summary:
    # These imports load NumPy and gguf, which GGUF files do not need.
    from corral.catalog.convert import Checkpoint
    from corral.catalog.weights import checkpoints

    checkpoint = Checkpoint.at(path.parent)
    config, kind = checkpoint.read(CONFIG, dict[str, Any]), checkpoints.kind_of(checkpoint)
    template = checkpoints.chat_template(path.parent)
    method, values = checkpoints.quantization_method(checkpoint), checkpoints.count_weights(path)
    precision = method or config.get("dtype") or config.get("torch_dtype")
    return Summary(
        architecture=str(config.get("model_type")),
        parameters=0 if method else values,  # Quantized weights are packed several to a value.
        trained_context=_first_integer(config, "max_position_embeddings", "n_positions", "context_length"),
        width=_first_integer(config, "hidden_size", "n_embd"),
        kind="chat" if kind == "completion" and template else kind,
        abilities=template_abilities(template),
        precision=str(precision) if precision else None,
    )


def _first_integer(config: dict[str, Any], *keys: str) -> int | None:
    return next((value for key in keys if isinstance(value := config.get(key), int)), None)


def _kind(header: Header) -> Kind:
    """Return what a GGUF model does, judged by its pooling type, its attention and its chat template."""
    architecture = header.metadata["general.architecture"]
    pooling = header.metadata.get(f"{architecture}.pooling_type", _NO_POOLING)
    # llama.cpp's own converter gives some rerankers a classifier but no pooling type.
    has_classifier = "cls.weight" in header.tensors or "cls.output.weight" in header.tensors
    if pooling == _RANK_POOLING or (pooling == _NO_POOLING and has_classifier):
        return "rerank"
    if pooling != _NO_POOLING or not header.metadata.get(f"{architecture}.attention.causal", True):
        return "embedding"
    return "chat" if "tokenizer.chat_template" in header.metadata else "completion"


def template_abilities(template: str) -> frozenset[str]:
    """Return which of "tools" and "thinking" a chat template mentions."""
    return frozenset(
        ability for ability, word in (("tools", "tools"), ("thinking", "think")) if word in template
    )


def _ollama_only_evidence(header: Header) -> str | None:
    """Return the first sign that a file needs Ollama's patched llama.cpp, or None if it has none."""
    architecture = str(header.metadata["general.architecture"])
    if architecture in _OLLAMA_ARCHITECTURES:
        return f"the architecture {architecture}"
    for name in header.tensors:
        if name.startswith(_OLLAMA_TENSOR_PREFIXES) or name in _OLLAMA_TENSORS.get(architecture, ()):
            return f"the tensor {name}"
    for key in _OLLAMA_KEYS.get(architecture, ()):
        if f"{architecture}.{key}" in header.metadata:
            return f"the key {architecture}.{key}"
    if architecture == "gemma4" and header.metadata.get("tokenizer.ggml.model") == "llama":
        return "another model's kind of tokenizer"
    if architecture == "gemma3n" and _has_two_vocabularies(header):
        return "embeddings for two sizes of vocabulary"
    return f"{_CHARACTER_MAP} as text" if _CHARACTER_MAP in header.text_arrays else None


def _lacks_llama3_pre_tokenizer(header: Header) -> bool:
    """Detect a Llama 3 that names no pre-tokenizer. llama.cpp then splits text as GPT-2 does, and replies suffer."""
    is_llama3 = header.metadata["general.architecture"] == "llama" and (
        header.integer("tokenizer.ggml.bos_token_id") == _LLAMA3_BOS
    )
    return is_llama3 and header.metadata.get("tokenizer.ggml.pre", "") in ("", "default")


def _has_two_vocabularies(header: Header) -> bool:
    """Return whether Gemma 3n's token embedding and per-layer embedding differ in their number of tokens."""
    width, layers, layer_width = (
        header.integer(f"gemma3n.{key}") or 0
        for key in ("embedding_length", "block_count", "embedding_length_per_layer_input")
    )
    whole, by_layer = (header.tensors.get(f"{name}token_embd.weight", 0) for name in ("", "per_layer_"))
    return bool(by_layer and layer_width) and whole * layers * layer_width != by_layer * width
