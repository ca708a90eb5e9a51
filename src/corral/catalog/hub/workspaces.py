"""The folders under the store's `partial/`, in which models are downloaded and converted.

Each source has one workspace and one lock, and only the holder of the lock changes the workspace.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from corral.catalog.filenames import children
from corral.catalog.hub.source import RemoteSource
from corral.core.errors import DownloadError

OnWait = Callable[[], None] | None
"""Is called twice a second while another thread or process has a lock. Raising from it gives up."""

_WAIT_SECONDS = 0.5
_NOTE = "pull.json"


class _Note(msgspec.Struct):
    """Says which model a workspace's files are for."""

    format: Literal[1]
    source: str
    quant: str | None


@dataclass(frozen=True)
class Unfinished:
    """A pull that is running, or that was interrupted and has left files to resume from."""

    workspace: str
    """The name of its folder."""
    origin: RemoteSource | None
    """What is being pulled, or None if the workspace does not say."""
    size_bytes: int
    is_running: bool

    @property
    def name(self) -> str:
        return self.origin.name if self.origin else self.workspace


class Workspaces:
    """Locks, lists and clears the workspaces of one store. An `OSError` under a lock becomes a `DownloadError`."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def path_of(self, origin: RemoteSource) -> Path:
        digest = hashlib.sha256(os.fsencode(origin.identity)).hexdigest()[:16]
        return self._root / "partial" / f"{slug(origin.identity)}-{digest}"

    def locked(self, origin: RemoteSource, on_wait: OnWait = None) -> AbstractContextManager[Path]:
        """Take the source's lock and yield its workspace, which still holds what an earlier attempt left."""
        return self._locked(self.path_of(origin), origin.name, on_wait)

    @contextlib.contextmanager
    def pulling(self, origin: RemoteSource, on_wait: OnWait) -> Iterator[Path]:
        """Do as `locked` does, and note what is being pulled, so that it can be listed if it is interrupted."""
        with self.locked(origin, on_wait) as workspace:
            note = workspace / _NOTE
            earlier, earlier_bytes = _read_note(workspace), _size(workspace)
            _write_note(workspace, origin)
            is_done = False
            try:
                yield workspace
                is_done = True
            finally:
                # Any files that this pull has not added to are those of another quant.
                left_bytes = _size(workspace)
                if not left_bytes or (is_done and earlier in (None, origin)):
                    note.unlink(missing_ok=True)
                elif earlier and (is_done or left_bytes == earlier_bytes):
                    _write_note(workspace, earlier)

    def unfinished(self) -> list[Unfinished]:
        """Describe each workspace that holds files."""
        return [
            Unfinished(folder.name, _read_note(folder), size_bytes, self._is_locked(folder))
            for folder in children(self._root / "partial")
            if (size_bytes := _size(folder))
        ]

    def discard(self, pull: Unfinished, on_wait: OnWait = None) -> int:
        """Delete what a pull has left, and return the bytes freed. No stored model is touched."""
        with self._locked(self._root / "partial" / pull.workspace, pull.name, on_wait) as workspace:
            return clear(workspace)

    @contextlib.contextmanager
    def _locked(self, workspace: Path, name: str, on_wait: OnWait) -> Iterator[Path]:
        from filelock import FileLock, Timeout  # Slow to import, and not needed to read.

        try:
            workspace.parent.mkdir(parents=True, exist_ok=True)
            lock, held = FileLock(self._lock_path(workspace)), None
            while not held:
                try:
                    held = lock.acquire(_WAIT_SECONDS)
                except Timeout:
                    if on_wait:
                        on_wait()
            with held:
                workspace.mkdir(exist_ok=True)
                try:
                    yield workspace
                finally:
                    _remove_empty_folders(workspace)
        except OSError as error:
            raise DownloadError(
                f"Cannot write {name} in {self._root} ({error.strerror or error}); "
                "make room there and check its rights, or set CORRAL_HOME to another folder."
            ) from error

    def _is_locked(self, workspace: Path) -> bool:
        from filelock import FileLock, Timeout

        try:
            with FileLock(self._lock_path(workspace), blocking=False):
                return False
        except OSError as error:  # A store that cannot be written to is not being pulled into.
            return isinstance(error, Timeout)

    def _lock_path(self, workspace: Path) -> Path:
        return self._root / "locks" / f"{workspace.name}.lock"


def clear(workspace: Path) -> int:
    """Delete a workspace whose lock is held, and return the bytes freed."""
    freed_bytes = _size(workspace)
    shutil.rmtree(workspace)
    return freed_bytes


def slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", name)[-80:].strip("-") or "model"


def _size(workspace: Path) -> int:
    """Add up a workspace's files, without its note."""
    total = 0
    for folder, _, files in os.walk(workspace):
        for path in {Path(folder, name) for name in files} - {workspace / _NOTE}:
            with contextlib.suppress(OSError):  # A running pull has just renamed it.
                total += path.lstat().st_size
    return total


def _write_note(workspace: Path, origin: RemoteSource) -> None:
    # Unlike msgspec, json can write a folder's name that is not valid Unicode.
    note = msgspec.to_builtins(_Note(1, origin.source, origin.quant))
    (workspace / _NOTE).write_text(json.dumps(note))


def _read_note(workspace: Path) -> RemoteSource | None:
    try:
        note = msgspec.json.decode((workspace / _NOTE).read_bytes(), type=_Note)
    except (OSError, ValueError):
        return None
    return RemoteSource(note.source, note.quant)


def _remove_empty_folders(root: Path) -> None:
    for folder, _, _ in os.walk(root, topdown=False):
        with contextlib.suppress(OSError):  # The folder is not empty.
            Path(folder).rmdir()
