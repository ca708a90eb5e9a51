"""The models that Corral has downloaded or converted. docs/formats.md describes the format.

- A folder under `models/` is whole: it arrives by one rename, leaves by one, and never changes in between.
  So reading takes no lock.
- Only the holder of a source's lock touches its folder under `partial/`, or adds or removes its models.
- A folder without a manifest is not ours, and is never deleted.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from corral.catalog import folders
from corral.catalog.filenames import children
from corral.catalog.hub.source import RemoteSource
from corral.catalog.model import Candidate
from corral.core.errors import DownloadError

FORMAT = 1
MANIFEST = "corral.json"


class _Versioned(msgspec.Struct, kw_only=True):
    format: int = FORMAT


class Manifest(_Versioned, kw_only=True):
    source: str
    quant: str
    default: bool
    """The source's name alone, with no `:quant`, means this model."""
    file: Annotated[str, msgspec.Meta(pattern=r"^[^/\\]+$")]
    revision: str
    """The repository's commit, or the folder's fingerprint."""

    @property
    def origin(self) -> RemoteSource:
        return RemoteSource(self.source, None if self.default else self.quant)

    def satisfies(self, origin: RemoteSource) -> bool:
        labels = (self.quant.casefold(), self.file.casefold())
        same_quant = origin.quant.casefold() in labels if origin.quant else self.default
        return same_quant and origin.identity == self.origin.identity

    def is_stale(self) -> bool:
        """A conversion whose folder is gone is still good."""
        folder = self.origin.folder
        return bool(
            folder and folders.has_safetensors(folder) and folders.fingerprint(folder) != self.revision
        )


@dataclass(frozen=True)
class _Entry:
    folder: Path
    manifest: Manifest | None
    problem: str | None = None
    """Why there is no manifest."""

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
            configure=folders.read_beside,
        )


class Store:
    def __init__(self, root: Path) -> None:
        self._root = root

    def candidates(self) -> list[Candidate]:
        return [entry.candidate() for entry in self._entries()]

    def lookup(self, origin: RemoteSource, *, stale: bool = False) -> Candidate | None:
        """`stale` also accepts a conversion of a folder that has changed since."""
        for entry in self._entries():
            manifest = entry.manifest
            if manifest and manifest.satisfies(origin) and (stale or not manifest.is_stale()):
                return entry.candidate()
        return None

    @contextlib.contextmanager
    def workspace(self, origin: RemoteSource, on_wait: Callable[[], None] = lambda: None) -> Iterator[Path]:
        """Takes the source's lock, and gives the folder that holds what an earlier attempt left."""
        from filelock import FileLock, Timeout  # Slow to import, and not needed to read.

        partial = self._partial(origin)
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._root / "locks" / f"{partial.name}.lock")
            try:
                held = lock.acquire(blocking=False)
            except Timeout:
                on_wait()
                held = lock.acquire()
            with held:
                partial.mkdir(exist_ok=True)
                try:
                    yield partial
                finally:
                    _prune(partial)
        except OSError as error:
            raise DownloadError(
                f"Cannot write {origin.name} in {self._root} ({error.strerror or error}); "
                "make room there and check its rights, or set CORRAL_HOME to another folder."
            ) from error

    def publish(self, manifest: Manifest, files: Sequence[Path]) -> Candidate:
        """Moves finished files out of a workspace, in place of any model of the same source and quant."""
        origin = RemoteSource(manifest.source, manifest.quant)
        for entry in self._entries():
            if entry.manifest and entry.manifest.satisfies(origin):
                shutil.rmtree(entry.folder.rename(self._partial(origin) / entry.folder.name))
            elif entry.manifest and entry.manifest.satisfies(RemoteSource(origin.source)):
                # A name keeps its meaning, even if the repository has since gained a better default.
                manifest = msgspec.structs.replace(manifest, default=False)

        staged = self._partial(origin) / f"{_slug(origin.name)}-{uuid.uuid4().hex[:8]}"
        staged.mkdir()
        (staged / MANIFEST).write_text(json.dumps(msgspec.to_builtins(manifest), indent=2) + "\n")
        for path in (*files, staged / MANIFEST):
            _sync(path)
        for path in files:
            # A checkpoint has folders of its own.
            inner = path.relative_to(files[0].parent) if files[0].parent in path.parents else path.name
            (staged / inner).parent.mkdir(exist_ok=True)
            path.rename(staged / inner)
        (self._root / "models").mkdir(exist_ok=True)
        return _Entry(staged.rename(self._root / "models" / staged.name), manifest).candidate()

    def has_unfinished(self, origin: RemoteSource) -> bool:
        return self._partial(origin).exists()

    def remove(self, origin: RemoteSource, model: Candidate | None) -> int:
        """Deletes a stored model, and what unfinished work its source has left. Returns the bytes freed."""
        with self.workspace(origin) as partial:
            if model:
                with contextlib.suppress(FileNotFoundError):  # Another process was first.
                    model.path.parent.rename(partial / model.path.parent.name)
            freed_bytes = sum(path.lstat().st_size for path in partial.rglob("*") if path.is_file())
            shutil.rmtree(partial)
        return freed_bytes

    def _entries(self) -> list[_Entry]:
        return [entry for folder in children(self._root / "models") if (entry := _read_entry(folder))]

    def _partial(self, origin: RemoteSource) -> Path:
        digest = hashlib.sha256(os.fsencode(origin.identity)).hexdigest()[:16]
        return self._root / "partial" / f"{_slug(origin.identity)}-{digest}"


def _read_entry(folder: Path) -> _Entry | None:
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


def _slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", name)[-80:].strip("-") or "model"


def _sync(path: Path) -> None:
    """Without this, a power cut could keep the rename and lose the data."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _prune(root: Path) -> None:
    for folder, _, _ in os.walk(root, topdown=False):
        with contextlib.suppress(OSError):  # Not empty.
            Path(folder).rmdir()
