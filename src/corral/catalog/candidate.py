"""A model that has a name and a place, but has not been opened yet."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from corral.catalog.filenames import split_parts
from corral.catalog.header import Header, read_header
from corral.catalog.model import ModelFile, ModelInfo
from corral.catalog.origin import Origin
from corral.catalog.stamps import stamp
from corral.core.errors import ModelError
from corral.core.facts import Kind

_NO_POOLING, _RANK_POOLING = 0, 4


@dataclass(frozen=True)
class Candidate:
    name: str
    path: Path
    stored: bool = False
    problem: str | None = None
    """A fault that is known without opening the file."""
    origin: Origin | None = None
    """What it is downloaded or converted from."""

    @property
    def place(self) -> Path:
        """Where the user would look for it."""
        return (self.origin and self.origin.folder) or self.path

    def answers_to(self, name: str) -> bool:
        """A stored model also goes by its name with the quant spelled out. Only a folder's case counts."""
        if self.origin is None:
            return name == self.name
        if self.origin.folder and not name.startswith(self.origin.folder.name):
            return False
        return name.casefold() in (self.name.casefold(), self.origin.name.casefold())

    def check(self) -> ModelFile:
        watched = {path: stamp(path) for path in split_parts(self.path)}
        kind = _kind(self._headers()[0])
        return ModelFile(self.name, self.path, kind, revision=tuple(watched.values()), watched=watched)

    def describe(self) -> ModelInfo:
        files: list[os.stat_result] = []
        for part in split_parts(self.path):
            with contextlib.suppress(OSError):  # Reading the headers reports it.
                files.append(part.stat())
        size_bytes = sum(file.st_size for file in files)
        modified = max((file.st_mtime for file in files), default=0.0)
        info = ModelInfo(self.name, self.path, size_bytes, modified, self.stored)
        try:
            headers = self._headers()
        except ModelError as error:
            return replace(info, problem=str(error))
        architecture = str(headers[0].metadata["general.architecture"])
        context = headers[0].metadata.get(f"{architecture}.context_length")
        return replace(
            info,
            architecture=architecture,
            parameters=sum(sum(header.tensors.values()) for header in headers),
            quantization=_quantization(headers[0]),
            trained_context=context if isinstance(context, int) else None,
            kind=_kind(headers[0]),
        )

    def _headers(self) -> list[Header]:
        if self.problem:
            raise ModelError(self.problem)
        try:
            return read_model(self.path)
        except ModelError as error:
            if not self.stored:
                raise
            raise ModelError(f"{error} Run `corral rm {self.name}` first.") from error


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


def _quantization(header: Header) -> str | None:
    from gguf import LlamaFileType  # Slow to import, and not needed to load a model.

    names: dict[object, str] = {member.value: member.name for member in LlamaFileType}
    name = names.get(header.metadata.get("general.file_type"))
    return name and name.removeprefix("MOSTLY_").removeprefix("ALL_")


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
