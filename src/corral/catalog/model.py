"""What the catalog tells the layers above it about a model."""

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

# Any file in any models folder may claim a name, and those are too many to watch on every request.
_TRUSTED_SECONDS = 5.0


@dataclass(frozen=True)
class ModelFile:
    """A checked model and the name that clients call it by. Two are equal if they load and answer alike."""

    name: str
    path: Path
    """The GGUF file, the first part of a split one, or a checkpoint's config.json."""
    kind: Kind
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The fields of `Settings` that the model's own files set: checked, and with absolute paths."""
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The same for `Options` and `ChatOptions`. A request's own values come first."""
    revision: tuple[Stamp, ...] = ()
    """Of the weights, and of each file that the settings name."""
    source: Path | None = field(default=None, compare=False)
    """The model file or manifest that describes it, if there is one."""
    warnings: tuple[str, ...] = field(default=(), compare=False)
    """The keys in its files that have no effect, and why."""
    paired: bool = field(default=False, compare=False)
    """Its `mmproj` only lies beside the weights, and nobody asked for it."""
    reference: Reference | None = None
    """Set for a model on an external backend. Its `path` is its model file, unless the weights are here."""
    trusts_code: bool = False
    watched: Mapping[Path, Stamp] = field(default_factory=dict, compare=False, repr=False)
    found_at: float = field(default_factory=time.monotonic, compare=False, repr=False)

    def is_current(self) -> bool:
        """Costs a few `stat` calls. If not, look the name up again: the answer may well be an equal one."""
        recent = time.monotonic() - self.found_at < _TRUSTED_SECONDS
        return recent and all(stamp(path) == seen for path, seen in self.watched.items())


@dataclass(frozen=True)
class ModelInfo:
    """What a model's headers say. With a `problem` it cannot be loaded, and the fields after it are None."""

    name: str
    path: Path
    size_bytes: int
    modified: float
    stored: bool
    """Corral downloaded or converted it, and so may delete it."""
    problem: str | None = None
    architecture: str | None = None
    parameters: int | None = None
    quantization: str | None = None
    trained_context: int | None = None
    kind: Kind | None = None
    source: Path | None = None
    """The model file or manifest that describes it, if there is one."""
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    warnings: tuple[str, ...] = ()
    """These three are as in `ModelFile`."""
    backend: str | None = None
    reference: Reference | None = None


# MERGED: A model's metadata under GGUF's keys, as far as its backend has any.


def metadata_of(info: ModelInfo) -> Mapping[str, Any]:
    if info.reference:
        return {}
    if backends.of_file(info.path) == backends.LLAMA_CPP:
        return read_header(info.path).metadata
    from corral.catalog.weights import checkpoints  # With NumPy and gguf, which a GGUF file does not need.

    return {
        "general.architecture": info.architecture,
        f"{info.architecture}.context_length": info.trained_context,
        "tokenizer.chat_template": checkpoints.chat_template(info.path.parent),
    }


# MERGED: A model that has a name and a place, but has not been opened yet.


_UNOPENED = Summary(architecture="", parameters=0, kind="chat")


@dataclass(frozen=True)
class Candidate:
    name: str
    path: Path
    stored: bool = False
    problem: str | None = None
    """A fault that is known without opening the file."""
    origin: RemoteSource | None = None
    """What it is downloaded or converted from."""
    source: Path | None = None
    """The model file or manifest that describes it."""
    line: int = 1
    wanted: RemoteSource | None = None
    """The weights that its model file asks for, if they are not among the user's files."""
    reference: Reference | None = None
    """What an external backend is to load, which we never open."""
    aliases: tuple[str, ...] = field(default=(), compare=False)
    ignores_case: bool = False
    configure: Callable[[ConfigBuilder], None] = field(default=lambda _: None, compare=False)
    """Reads its settings. That waits until they are needed, so that finding one model among many is quick."""

    @property
    def place(self) -> str:
        """Where the user would look for it."""
        place = self.source or (self.origin and self.origin.folder) or self.path
        return f"{place} (line {self.line})" if self.line > 1 else str(place)

    @property
    def created(self) -> bool:
        return self.stored and self.source is not None

    def answers_to(self, name: str) -> bool:
        """A stored model also goes by its name with the quant spelled out. Only a folder's case counts."""
        names = (self.name, *self.aliases)
        if self.origin:
            if self.origin.folder and not name.startswith(self.origin.folder.name):
                return False
            return name.casefold() in (self.name.casefold(), self.origin.name.casefold())
        return name.casefold() in map(str.casefold, names) if self.ignores_case else name in names

    def check(self) -> ModelFile:
        weights = {part: stamp(part) for part in model_parts(self.path)}
        folder = (self.source or self.path).parent
        watched = {path: stamp(path) for path in (self.source, folder) if path}
        with self._faults():
            config = self._config(_UNOPENED if self.reference else summarize(self.path))
        return ModelFile(
            self.name,
            self.path,
            config.kind,
            config.settings,
            config.defaults,
            revision=(*weights.values(), *config.loaded.values()),
            source=self.source,
            warnings=tuple(config.warnings),
            paired=config.paired,
            reference=self.reference,
            trusts_code=config.trusts_code,
            watched=watched | weights | config.loaded | config.consulted,
        )

    def describe(self, seen: HeaderCache) -> ModelInfo:
        stamps = [part for part in map(stamp, model_parts(self.path)) if part]
        size_bytes = sum(size for _, size, _ in stamps)
        modified = max((nanoseconds for _, _, nanoseconds in stamps), default=0) / 1e9
        info = ModelInfo(self.name, self.path, size_bytes, modified, self.stored, source=self.source)
        try:
            with self._faults():
                sighting = CachedHeader((), _UNOPENED, None) if self.reference else seen.look_at(self.path)
                config = self._config(sighting.summary)
        except ModelError as error:
            return replace(info, problem=str(error))
        return replace(
            info,
            architecture=sighting.summary.architecture,
            parameters=sighting.summary.parameters,
            quantization=sighting.quantization,
            trained_context=sighting.summary.trained_context,
            kind=config.kind,
            settings=config.settings,
            defaults=config.defaults,
            warnings=(*config.warnings, *config.unused),
            backend=config.backend,
            reference=self.reference,
        )

    def _config(self, summary: Summary) -> ConfigBuilder:
        config = ConfigBuilder(self.path, summary, is_external=bool(self.reference))
        self.configure(config)
        config.check()
        return config

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        if self.problem:
            raise ModelError(self.problem)
        try:
            yield
        except ModelError as error:
            if not self.stored:
                raise
            raise ModelError(f"{error} Run `corral rm {self.name}` first.") from error


def broken(name: str, source: Path, error: ModelError, line: int = 1) -> Candidate:
    return Candidate(name, source, problem=str(error), source=source, line=line)
