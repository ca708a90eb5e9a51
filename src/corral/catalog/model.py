"""A model as the catalog sees it: `Candidate` before it is opened, `ModelFile` to load, `ModelInfo` to show."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from corral.catalog.filenames import model_parts
from corral.catalog.hub.source import RemoteSource
from corral.catalog.modelfiles.builder import ConfigBuilder
from corral.catalog.weights.header import read_header
from corral.catalog.weights.summary import CachedHeader, HeaderCache, Summary, summarize
from corral.config import backends
from corral.config.load_spec import Reference
from corral.core.errors import ModelError
from corral.core.files import Stamp, stamp
from corral.core.model_info import Kind

# How long a lookup stays valid. Any file in any models folder may claim a name, and those are too many to
# watch on every request.
_TRUSTED_SECONDS = 5.0

# Stands in for the headers of a model on an external backend, whose weights Corral never opens.
_EXTERNAL_SUMMARY = Summary(architecture="", parameters=0, kind="chat")


@dataclass(frozen=True)
class ModelFile:
    """A model that has been checked and is ready to load, as `Catalog.resolve` and `Catalog.find` return it.

    Two of them are equal if they would load the same files and answer requests in the same way.
    """

    name: str
    """The name that clients call the model by."""
    path: Path
    """The GGUF file, the first part of a split GGUF, or a transformers checkpoint's config.json."""
    kind: Kind
    """What the model does: "chat", "completion", "embedding", "rerank", "speech" or "transcription"."""
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The load settings (fields of `Settings`) that the model's own files set, validated and with absolute paths."""
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The request defaults (fields of `Options` and `ChatOptions`): the model file's, over those of the weights."""
    revision: tuple[Stamp, ...] = ()
    """The inode, size and modification time of the weights and of each file that the worker loads with them."""
    source: Path | None = field(default=None, compare=False)
    """The model file (YAML or .kcpps) or Ollama manifest that describes the model, if there is one."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """One line for each thing in the model's files that has no effect or was worked around, with the reason."""
    paired: bool = field(default=False, compare=False)
    """Whether the `mmproj` setting is a projector that was found beside the weights, and that no file names."""
    reference: Reference | None = None
    """How an external backend finds the weights, or None for a built-in backend.

    When it is set, `path` is the model file itself, unless the weights are on this machine.
    """
    trusts_code: bool = False
    """Whether the model file sets `trust_remote_code`, which lets a checkpoint run its own Python code."""
    watched: Mapping[Path, Stamp] = field(default_factory=dict, compare=False, repr=False)
    """The files and folders that `is_current` checks, each with its stamp at the time of the lookup."""
    found_at: float = field(default_factory=time.monotonic, compare=False, repr=False)
    """The `time.monotonic()` of the lookup."""
    mtp_head: Path | None = field(default=None, compare=False)
    """The multi-token prediction head that belongs to the model, if it has one as a file. It is not loaded."""
    saved: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The load settings that the user saved for the model, which come before `settings`."""

    def is_current(self) -> bool:
        """Return whether the lookup is under five seconds old and none of the model's files has changed.

        This costs a few `stat` calls. If it is false, look the name up again: the result is often an equal
        model.
        """
        recent = time.monotonic() - self.found_at < _TRUSTED_SECONDS
        return recent and all(stamp(path) == seen for path, seen in self.watched.items())


@dataclass(frozen=True)
class ModelInfo:
    """A description of a model from its headers and settings, as `Catalog.list` and `Catalog.describe` return it.

    A model with a `problem` cannot be loaded, and the fields after that one are None or empty, except
    `source`.
    """

    name: str
    """The name that clients call the model by."""
    path: Path
    """The GGUF file, the first part of a split GGUF, or a transformers checkpoint's config.json."""
    size_bytes: int
    """The size on disk of all parts of the weights."""
    modified: float
    """When the newest part of the weights was last changed, in seconds since the epoch."""
    stored: bool
    """Whether Corral downloaded, converted or created the model, so that `Catalog.remove` may delete it."""
    problem: str | None = None
    """Why the model cannot be loaded and what to do about it, or None if it is usable."""
    architecture: str | None = None
    """The GGUF's `general.architecture`, such as "llama", or a checkpoint's `model_type`."""
    parameters: int | None = None
    """The number of weights. It is 0 for a quantized checkpoint and for a model on an external backend."""
    quantization: str | None = None
    """The GGUF's file type, such as "Q4_K_M", or a checkpoint's quantization method or dtype."""
    trained_context: int | None = None
    """The context length in tokens that the model was trained for, if its files give one."""
    kind: Kind | None = None
    """What the model does: "chat", "completion", "embedding", "rerank", "speech" or "transcription"."""
    source: Path | None = None
    """The model file (YAML or .kcpps) or Ollama manifest that describes the model, if there is one."""
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The load settings that the model's own files set, as in `ModelFile.settings`."""
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The request defaults that the model file and the weights set, as in `ModelFile.defaults`."""
    warnings: tuple[str, ...] = ()
    """The lines of `ModelFile.warnings`, and one for each setting that llama.cpp ignores."""
    backend: str | None = None
    """What would run the model: "llama-cpp", "transformers" or the name of an external backend."""
    reference: Reference | None = None
    """How an external backend finds the weights, or None for a built-in backend."""
    mtp_head: Path | None = None
    """The model's multi-token prediction head, as in `ModelFile.mtp_head`."""
    short_names: tuple[str, ...] = ()
    """The names in Ollama's style, such as `qwen3:8b`, that the model was pulled by and answers to."""
    saved: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The load settings that the user saved for the model, which come before `settings`."""


@dataclass(frozen=True)
class Candidate:
    """A model that has a name and a path, but whose weights and settings have not been read yet."""

    name: str
    path: Path
    stored: bool = False
    """Whether the model lives in Corral's home: downloaded, converted or created."""
    problem: str | None = None
    """A reason why the model cannot be loaded that is known without opening the weights."""
    origin: RemoteSource | None = None
    """The repository or folder that the model is, or would be, downloaded or converted from."""
    source: Path | None = None
    """The model file or Ollama manifest that describes the model."""
    line: int = 1
    """The line of `source` to point the user to."""
    needs: RemoteSource | None = None
    """The weights that the model file asks for, if they have to be downloaded or converted."""
    reference: Reference | None = None
    """What an external backend is to load. Corral never opens those weights."""
    aliases: tuple[str, ...] = field(default=(), compare=False)
    short_names: tuple[str, ...] = field(default=(), compare=False)
    """The aliases that the user chose, which listings show."""
    folder_name: str | None = field(default=None, compare=False)
    """The name of the folder that the model has to itself, which means the model if it means nothing else."""
    ignores_case: bool = False
    configure: Callable[[ConfigBuilder], None] = field(default=lambda _: None, compare=False)
    """Reads the model's settings. It is called late, so that finding one model among many stays quick."""

    @property
    def location(self) -> str:
        """The file or folder, with its line, where the user would look for the model."""
        origin_folder = self.origin.folder if self.origin else None
        path = self.source or origin_folder or self.path
        return f"{path} (line {self.line})" if self.line > 1 else str(path)

    @property
    def is_user_model(self) -> bool:
        """Whether `Catalog.create` made the model."""
        return self.stored and self.source is not None

    def has_name(self, name: str) -> bool:
        """Return whether `name` is the model's name or one of its aliases.

        A stored model also goes by its name with the quant spelled out. Its repository and its quant match in
        any case, but the name of a source folder must match exactly.
        """
        names = (self.name, *self.aliases, *self.short_names)
        if self.origin:
            if self.origin.folder and not name.startswith(self.origin.folder.name):
                return False
            return name.casefold() in map(str.casefold, (*names, self.origin.name))
        return name.casefold() in map(str.casefold, names) if self.ignores_case else name in names

    def check(self) -> ModelFile:
        """Read the headers and the settings, and return the model for loading. Raises `ModelError` if unusable."""
        weights = {part: stamp(part) for part in model_parts(self.path)}
        folder = (self.source or self.path).parent
        watched = {path: stamp(path) for path in (self.source, folder) if path}
        with self._reporting_problems():
            config = self._read_config(_EXTERNAL_SUMMARY if self.reference else summarize(self.path))
        return ModelFile(
            name=self.name,
            path=self.path,
            kind=config.kind,
            settings=config.settings,
            defaults=config.defaults,
            revision=(*weights.values(), *config.loaded.values()),
            source=self.source,
            warnings=tuple(config.warnings),
            paired=config.paired,
            reference=self.reference,
            trusts_code=config.trusts_code,
            watched=watched | weights | config.loaded | config.consulted,
            mtp_head=config.mtp_head,
        )

    def describe(self, cache: HeaderCache) -> ModelInfo:
        """Read the model for a listing. An error becomes the result's `problem` instead of being raised."""
        stamps = [part for part in map(stamp, model_parts(self.path)) if part]
        size_bytes = sum(size for _, size, _ in stamps)
        modified = max((nanoseconds for _, _, nanoseconds in stamps), default=0) / 1e9
        info = ModelInfo(
            name=self.name,
            path=self.path,
            size_bytes=size_bytes,
            modified=modified,
            stored=self.stored,
            short_names=self.short_names,
            source=self.source,
        )
        try:
            with self._reporting_problems():
                header = (
                    CachedHeader((), _EXTERNAL_SUMMARY, None) if self.reference else cache.read(self.path)
                )
                config = self._read_config(header.summary)
        except ModelError as error:
            return replace(info, problem=str(error))
        return replace(
            info,
            architecture=header.summary.architecture,
            parameters=header.summary.parameters,
            quantization=header.quantization,
            trained_context=header.summary.trained_context,
            kind=config.kind,
            settings=config.settings,
            defaults=config.defaults,
            warnings=(*config.warnings, *config.unused),
            backend=config.backend,
            mtp_head=config.mtp_head,
            reference=self.reference,
        )

    def _read_config(self, summary: Summary) -> ConfigBuilder:
        config = ConfigBuilder(self.path, summary, is_external=bool(self.reference))
        self.configure(config)
        config.finish()
        return config

    @contextlib.contextmanager
    def _reporting_problems(self) -> Iterator[None]:
        """Raise the known `problem`, if any, and add the remedy to the error of a damaged stored model."""
        if self.problem:
            raise ModelError(self.problem)
        try:
            yield
        except ModelError as error:
            if not self.stored:
                raise
            raise ModelError(f"{error} Run `corral rm {self.name}` first.") from error


def broken_candidate(name: str, source: Path, error: ModelError, line: int = 1) -> Candidate:
    """Return the candidate for a model file that cannot be read, so that it is listed with its error."""
    return Candidate(name, source, problem=str(error), source=source, line=line)


def metadata_of(info: ModelInfo) -> Mapping[str, Any]:
    """Return a model's metadata under GGUF's keys.

    A checkpoint has only its architecture, context length and chat template. An external backend's model has
    none.
    """
    if info.reference:
        return {}
    if backends.of_file(info.path) == backends.LLAMA_CPP:
        return read_header(info.path).metadata
    from corral.catalog.weights import checkpoints  # Imports NumPy and gguf, which GGUF files do not need.

    return {
        "general.architecture": info.architecture,
        f"{info.architecture}.context_length": info.trained_context,
        "tokenizer.chat_template": checkpoints.chat_template(info.path.parent),
    }
