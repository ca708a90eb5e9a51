"""What the headers of a model's parts say about it."""

import os
from pathlib import Path

import msgspec

from corral.catalog.filenames import split_parts
from corral.catalog.weights import ollama_patches
from corral.catalog.weights.header import Header, read_header
from corral.config.backends import CONFIG
from corral.core.errors import ModelError
from corral.core.model_info import Kind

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
        ollama_only=ollama_patches.evidence(first),
        lacks_llama3_splitting=ollama_patches.lacks_llama3_splitting(first),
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
