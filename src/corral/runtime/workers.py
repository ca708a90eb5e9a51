"""The loaded models, by the names that callers use for them."""

import os
import threading
from collections import defaultdict
from pathlib import Path

from corral.catalog import Catalog, ModelFile
from corral.catalog.filenames import split_parts
from corral.core.errors import InvalidRequestError, ModelNotFoundError
from corral.core.loading import Loading
from corral.core.settings import Settings
from corral.engine.tiers.folder import cache_folder
from corral.runtime.worker import Worker


class Workers:
    """Safe from any thread. A file is loaded once, however many ask for it and under whatever name."""

    def __init__(self, catalog: Catalog, settings: Settings, home: Path | None) -> None:
        self._cache_folder = cache_folder(home)
        self.catalog = catalog
        self._settings = settings
        self._files: dict[tuple[str, str], ModelFile] = {}
        self._started: dict[Path, Worker] = {}
        self._ready: dict[Path, Worker] = {}
        self._loading: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()
        self._closed = False

    @property
    def files(self) -> list[ModelFile]:
        """Every model that has been loaded, first one first."""
        return list(dict.fromkeys(list(self._files.values())))

    def running(self, model: str, *, trusted: bool) -> Worker | None:
        """Never blocks."""
        file = self._files.get(_key(model, trusted))
        worker = self._ready.get(file.path) if file else None
        return worker if worker and worker.alive else None

    def load(self, model: str, *, trusted: bool) -> Worker:
        """Only a trusted name may be a path or start a download."""
        if worker := self.running(model, trusted=trusted):
            return worker
        key = _key(model, trusted)
        file = self._files.get(key) or (self._resolve(model) if trusted else self.catalog.find(model))
        with self._lock:
            loading = self._loading[file.path]
        with loading:
            worker = self._ready.get(file.path)
            if not (worker and worker.alive):
                worker = self._start(file)
                worker.load()
                self._ready[file.path] = worker
        self._files[key] = file
        for name in (model, file.name):
            self._files.setdefault(_key(name, trusted=False), file)
        return worker

    def _resolve(self, model: str) -> ModelFile:
        try:
            return self.catalog.resolve(model)
        except ModelNotFoundError:
            # The name of a file that was loaded by its path.
            if (loaded := self._files.get(_key(model, trusted=False))) and loaded.name == model:
                return loaded
            raise

    def _start(self, file: ModelFile) -> Worker:
        draft = self._settings.draft_model
        draft_path = self.catalog.resolve(draft).path if draft else None
        loading = Loading(split_parts(file.path), file.kind, draft_path, self._cache_folder, self._settings)
        with self._lock:
            if self._closed:
                raise InvalidRequestError("This engine is closed. Make a new one.")
            worker = self._started[file.path] = Worker(file, loading)
        return worker

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._started.values():
            worker.close()


def _key(model: str, trusted: bool) -> tuple[str, str]:
    """A trusted name may be a relative path, and then means another file in each working folder."""
    try:
        return (os.getcwd() if trusted else ""), model  # noqa: PTH109 (this runs for every request)
    except FileNotFoundError:
        return os.sep, model
