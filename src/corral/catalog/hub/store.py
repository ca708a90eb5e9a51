"""The model store: the models that Corral has downloaded or converted. docs/formats.md describes its layout.

These invariants always hold:

- A folder under `models/` is complete: it arrives by one rename, and leaves by one. In between, only its manifest
  may be replaced, also by a rename. So reading takes no lock.
- Only the holder of a source's lock adds or removes its models.
- A folder without a manifest is not Corral's, and is never deleted.
"""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec

from corral.catalog import folders
from corral.catalog.filenames import MANIFEST, children
from corral.catalog.hub.source import RemoteSource
from corral.catalog.hub.workspaces import OnWait, Workspaces, clear, slug
from corral.catalog.model import Candidate
from corral.catalog.modelfiles.builder import ConfigBuilder
from corral.catalog.weights.sampling import SamplingDefaults
from corral.config.backends import CONFIG
from corral.core.files import atomic_write

FORMAT = 1


class _Versioned(msgspec.Struct, kw_only=True):
    """The part of a manifest that every format shares, which is read first to detect a newer format."""

    format: int = FORMAT


class Manifest(_Versioned, kw_only=True):
    """The contents of a stored model's corral.json. The field names are the keys on disk."""

    source: str
    """The repository as `owner/repo`, or the absolute path of the folder that was converted."""
    quant: str
    default: bool
    """Whether the source's name alone, with no `:quant`, means this model."""
    file: Annotated[str, msgspec.Meta(pattern=r"^[^/\\]+$")]
    """The name of the first file of the weights, in the manifest's own folder."""
    revision: str
    """The repository's commit, or the source folder's fingerprint."""
    tags: tuple[str, ...] = ()
    """The other tags that meant this model in its repository, such as `Q4_K_M` for the quant `UD-Q4_K_M`."""
    short_names: tuple[str, ...] = ()
    """The names in Ollama's style that the user has pulled this model by, such as `qwen3:8b`."""

    @property
    def origin(self) -> RemoteSource:
        """The source as the model is listed: without a quant if this is the default model."""
        return RemoteSource(self.source, None if self.default else self.quant)

    def satisfies(self, origin: RemoteSource) -> bool:
        """Return whether this is the model that `origin` asks for: by a tag or as the default."""
        tags = map(str.casefold, (self.quant, self.file, *self.tags))
        same_quant = origin.quant.casefold() in tags if origin.quant else self.default
        return same_quant and origin.identity == self.origin.identity

    def is_stale(self) -> bool:
        """Return whether the source folder has changed since the conversion. A folder that is gone has not."""
        folder = self.origin.folder
        return bool(
            folder and folders.has_safetensors(folder) and folders.fingerprint(folder) != self.revision
        )


@dataclass(frozen=True)
class _Entry:
    """One folder under `models/`."""

    folder: Path
    manifest: Manifest | None
    problem: str | None = None
    """Why the manifest could not be read, if `manifest` is None."""

    def candidate(self) -> Candidate:
        if self.manifest is None:
            return Candidate(self.folder.name, self.folder / MANIFEST, stored=True, problem=self.problem)
        origin, path = self.manifest.origin, self.folder / self.manifest.file
        stale = f"{origin.source} has changed since it was converted; run `corral pull {origin.name}`."
        return Candidate(
            origin.name,
            path,
            stored=True,
            problem=stale if self.manifest.is_stale() else None,
            origin=RemoteSource(origin.source, self.manifest.quant),
            aliases=tuple(RemoteSource(origin.source, tag).name for tag in self.manifest.tags),
            short_names=self.manifest.short_names,
            configure=partial(_configure, origin),
        )


def _configure(origin: RemoteSource, config: ConfigBuilder) -> None:
    folders.read_sidecars(config)
    # An earlier release converted without the sampling defaults, but the source folder may still have them.
    if origin.folder and config.sampling == SamplingDefaults():
        config.read_generation_config(origin.folder)


class ModelStore:
    """Looks up, adds and removes the stored models under one root folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.workspaces = Workspaces(root)

    def candidates(self) -> list[Candidate]:
        return [entry.candidate() for entry in self._entries()]

    def lookup(self, origin: RemoteSource, *, stale: bool = False) -> Candidate | None:
        """Return the stored model that `origin` asks for. `stale` also accepts an outdated conversion."""
        for entry in self._entries():
            manifest = entry.manifest
            if manifest and manifest.satisfies(origin) and (stale or not manifest.is_stale()):
                return entry.candidate()
        return None

    def adopt(self, origin: RemoteSource, is_wanted: Callable[[Manifest], bool]) -> Candidate | None:
        """Let `origin` name a model of its source that is stored under another tag, if one `is_wanted`.

        The caller holds the source's lock.
        """
        for entry in self._entries():
            manifest = entry.manifest
            if manifest and manifest.origin.identity == origin.identity and is_wanted(manifest):
                change = {"tags": (*manifest.tags, origin.quant)} if origin.quant else {"default": True}
                return _write_entry(entry.folder, msgspec.structs.replace(manifest, **change)).candidate()
        return None

    def add_short_name(self, model: Candidate, name: str) -> None:
        """Let `name` mean a stored model from now on."""
        assert model.origin
        with self.workspaces.locked(model.origin):
            if (entry := _read_entry(model.path.parent)) and (manifest := entry.manifest):
                names = tuple(dict.fromkeys([*manifest.short_names, name]))
                _write_entry(entry.folder, msgspec.structs.replace(manifest, short_names=names))

    def publish(self, manifest: Manifest, files: Sequence[Path]) -> Candidate:
        """Move finished files from a workspace into the store, replacing any model of the same source and quant.

        The caller holds the source's lock.
        """
        origin = RemoteSource(manifest.source, manifest.quant)
        for entry in self._entries():
            if entry.manifest and entry.manifest.satisfies(origin) and entry.manifest.quant == manifest.quant:
                shutil.rmtree(entry.folder.rename(self.workspaces.path_of(origin) / entry.folder.name))
            elif entry.manifest and entry.manifest.satisfies(RemoteSource(origin.source)):
                # A name keeps its meaning, even if the repository has since gained a better default.
                manifest = msgspec.structs.replace(manifest, default=False)

        staged = self.workspaces.path_of(origin) / f"{slug(origin.name)}-{uuid.uuid4().hex[:8]}"
        staged.mkdir()
        _write_entry(staged, manifest)
        for path in files:
            _fsync(path)
            # A checkpoint keeps its subfolders, while a GGUF model's side files come to lie beside it.
            inner = path.relative_to(files[0].parent) if manifest.file == CONFIG else path.name
            (staged / inner).parent.mkdir(exist_ok=True)
            path.rename(staged / inner)
        (self._root / "models").mkdir(exist_ok=True)
        return _Entry(staged.rename(self._root / "models" / staged.name), manifest).candidate()

    def remove(self, origin: RemoteSource, model: Candidate | None, on_wait: OnWait = None) -> int:
        """Delete a stored model and its source's unfinished downloads, and return the bytes freed."""
        with self.workspaces.locked(origin, on_wait) as workspace:
            if model:
                with contextlib.suppress(FileNotFoundError):  # Another process has already removed it.
                    model.path.parent.rename(workspace / model.path.parent.name)
            return clear(workspace)

    def _entries(self) -> list[_Entry]:
        return [entry for folder in children(self._root / "models") if (entry := _read_entry(folder))]


def _read_entry(folder: Path) -> _Entry | None:
    """Read the manifest in `folder`. Returns None if there is none, so that the folder is left alone."""
    path = folder / MANIFEST
    try:
        values = json.loads(path.read_bytes())
        if (version := msgspec.convert(values, _Versioned).format) > FORMAT:
            return _Entry(
                folder, None, f"{path} has the format {version}, which needs a newer Corral; upgrade."
            )
        return _Entry(folder, msgspec.convert(values, Manifest))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, msgspec.ValidationError) as error:
        return _Entry(folder, None, f"{path} is damaged ({error}); run `corral rm {folder.name}`.")


def _write_entry(folder: Path, manifest: Manifest) -> _Entry:
    with atomic_write(folder / MANIFEST, durable=True, under_lock=True) as file:
        file.write(json.dumps(msgspec.to_builtins(manifest), indent=2).encode() + b"\n")
    return _Entry(folder, manifest)


def _fsync(path: Path) -> None:
    """Flush a file to disk. Otherwise a power cut could keep the rename that follows and lose the data."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
