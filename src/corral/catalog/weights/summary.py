"""What the headers of a model's parts say about it."""

import contextlib
import os
import threading
import uuid
from functools import cache
from pathlib import Path

import msgspec

from corral.catalog.filenames import model_parts, split_parts
from corral.catalog.weights.header import Header, read_header
from corral.config.backends import CONFIG
from corral.core.errors import ModelError
from corral.core.files import Stamp, stamp
from corral.core.model_info import Kind

# MERGED: Recognises the GGUF files that Ollama rewrites while it loads them, and that llama.cpp fails on or misreads.
# MERGED:
# MERGED: The signs are those that Ollama's `llama/compat` looks for. A file of the same architecture from llama.cpp's own
# MERGED: converter has none of them.


_ARCHITECTURES = ("gptoss", "qwen25vl", "olmo3", "glm4moelite", "glmocr", "deepseekocr", "nemotron_h_omni")
_FOREIGN_TENSORS = ("v.", "mm.", "a.", "mtp.", "model.vision_tower.")
_TENSORS = {
    "gemma3": ("dense.0.weight",),
    "laguna": ("blk.0.attn_g.weight",),
    "lfm2": ("output_norm.weight",),
    "nemotron_h_moe": ("blk.0.ffn_latent_in.weight", "blk.1.ffn_latent_in.weight"),
    "qwen3next": ("blk.0.ssm_dt",),
}
_QWEN35_KEYS = ("vision.block_count", "image_token_id", "ssm.v_head_reordered", "rope.mrope_interleaved")
_KEYS = {
    "gemma3": ("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base"),
    "laguna": ("rope.swa.dimension_count", "rope.swa.freq_base"),
    "mistral3": ("rope.scaling.beta_fast", "rope.scaling.mscale_all_dim", "rope.scaling_beta"),
    "qwen35": _QWEN35_KEYS,
    "qwen35moe": _QWEN35_KEYS,
}
_CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"
_LLAMA3_BOS = 128000


def evidence(header: Header) -> str | None:
    architecture = str(header.metadata["general.architecture"])
    if architecture in _ARCHITECTURES:
        return f"the architecture {architecture}"
    for name in header.tensors:
        if name.startswith(_FOREIGN_TENSORS) or name in _TENSORS.get(architecture, ()):
            return f"the tensor {name}"
    for key in _KEYS.get(architecture, ()):
        if f"{architecture}.{key}" in header.metadata:
            return f"the key {architecture}.{key}"
    if architecture == "gemma4" and header.metadata.get("tokenizer.ggml.model") == "llama":
        return "another model's kind of tokenizer"
    if architecture == "gemma3n" and _has_two_vocabularies(header):
        return "embeddings for two sizes of vocabulary"
    return f"{_CHARACTER_MAP} as text" if _CHARACTER_MAP in header.text_arrays else None


def lacks_llama3_splitting(header: Header) -> bool:
    """Without the pre-tokenizer's name, llama.cpp splits text as GPT-2 does, and the replies get worse."""
    is_llama3 = header.metadata["general.architecture"] == "llama" and (
        header.integer("tokenizer.ggml.bos_token_id") == _LLAMA3_BOS
    )
    return is_llama3 and header.metadata.get("tokenizer.ggml.pre", "") in ("", "default")


def _has_two_vocabularies(header: Header) -> bool:
    width, layers, layer_width = (
        header.integer(f"gemma3n.{key}") or 0
        for key in ("embedding_length", "block_count", "embedding_length_per_layer_input")
    )
    whole, by_layer = (header.tensors.get(f"{name}token_embd.weight", 0) for name in ("", "per_layer_"))
    return bool(by_layer and layer_width) and whole * layers * layer_width != by_layer * width


_NO_POOLING, _RANK_POOLING = 0, 4


class Summary(msgspec.Struct, frozen=True):
    architecture: str
    parameters: int
    kind: Kind
    trained_context: int | None = None
    width: int | None = None
    file_type: int | None = None
    precision: str | None = None
    """A checkpoint has this in place of a file type."""
    abilities: frozenset[str] = frozenset()
    """Which of "tools" and "thinking" its own chat template knows of."""
    ollama_only: str | None = None
    """What shows that it needs Ollama's patched loader."""
    lacks_llama3_splitting: bool = False


def summarize(path: Path) -> Summary:
    if path.name == CONFIG:
        from corral.catalog.weights import (
            checkpoints,  # With NumPy and gguf, which a GGUF file does not need.
        )

        return checkpoints.summarize(path)
    headers = read_model(path)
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
        abilities=abilities(template),
        ollama_only=evidence(first),
        lacks_llama3_splitting=lacks_llama3_splitting(first),
    )


def abilities(template: str) -> frozenset[str]:
    return frozenset(
        ability for ability, word in (("tools", "tools"), ("thinking", "think")) if word in template
    )


def read_model(path: Path) -> list[Header]:
    """The header of each part. Raises `ModelError` unless the parts make up a whole model."""
    parts = split_parts(path)
    for part in parts:
        if len(parts) > 1 and not os.path.lexists(part):
            raise ModelError(f"{part} is missing; put all {len(parts)} parts of the model in that folder.")
    headers = [read_header(part) for part in parts]
    metadata = headers[0].metadata
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise ModelError(f"{path} is one of {count} parts, but is not named so; restore the parts' names.")
    role = "mmproj" if metadata.get("general.architecture") == "clip" else metadata.get("general.type")
    if role in ("mmproj", "adapter", "imatrix"):
        raise ModelError(f"{path} is an {role} file, not a model; name the model that it belongs to.")
    if "general.architecture" not in metadata or not any(header.tensors for header in headers):
        raise ModelError(f"{path} is a GGUF file without a model in it; download the model's own file.")
    return headers


def _kind(header: Header) -> Kind:
    architecture = header.metadata["general.architecture"]
    pooling = header.metadata.get(f"{architecture}.pooling_type", _NO_POOLING)
    # llama.cpp's own converter gives some rerankers a classifier but no pooling type.
    has_classifier = "cls.weight" in header.tensors or "cls.output.weight" in header.tensors
    if pooling == _RANK_POOLING or (pooling == _NO_POOLING and has_classifier):
        return "rerank"
    if pooling != _NO_POOLING or not header.metadata.get(f"{architecture}.attention.causal", True):
        return "embedding"
    return "chat" if "tokenizer.chat_template" in header.metadata else "completion"


# MERGED: Keeps each model's summary between runs, since one header can hold several megabytes of vocabulary.


# Raise it when a summary would come out differently.
_FORMAT = 1
_MAX_MODELS = 20_000


class CachedHeader(msgspec.Struct, frozen=True):
    stamps: tuple[Stamp, ...]
    summary: Summary
    quantization: str | None


class _Saved(msgspec.Struct):
    format: int
    models: dict[bytes, CachedHeader]


class HeaderCache:
    """Only listings use it, so losing the file costs time and nothing else."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._models: dict[bytes, CachedHeader] | None = None
        self._unsaved = False
        self._lock = threading.Lock()

    def look_at(self, path: Path) -> CachedHeader:
        key, stamps = os.fsencode(path), tuple(map(stamp, model_parts(path)))
        with self._lock:
            models = self._models = self._load() if self._models is None else self._models
            if (known := models.get(key)) and known.stamps == stamps:
                return known
        summary = summarize(path)
        with self._lock:
            models[key] = CachedHeader(
                stamps, summary, summary.precision or _quantizations().get(summary.file_type)
            )
            self._unsaved = True
            return models[key]

    def save(self) -> None:
        with self._lock:
            if not (self._unsaved and self._models):
                return
            self._unsaved = False
            newest = dict(list(self._models.items())[-_MAX_MODELS:])
        temporary = self._file.with_suffix(f".{uuid.uuid4().hex}")
        # A home that cannot be written to, or a size that only a damaged header has.
        with contextlib.suppress(OSError, OverflowError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            try:
                temporary.write_bytes(msgspec.msgpack.encode(_Saved(_FORMAT, newest)))
                temporary.replace(self._file)
            finally:
                temporary.unlink(missing_ok=True)

    def _load(self) -> dict[bytes, CachedHeader]:
        try:
            saved = msgspec.msgpack.decode(self._file.read_bytes(), type=_Saved)
        except (OSError, ValueError):
            return {}
        return saved.models if saved.format == _FORMAT else {}


@cache
def _quantizations() -> dict[int | None, str]:
    from gguf import LlamaFileType  # Slow to import, and not needed to load a model.

    return {
        member.value: member.name.removeprefix("MOSTLY_").removeprefix("ALL_") for member in LlamaFileType
    }
