"""The loaded models, by the names that callers use for them."""

import threading
from collections import defaultdict
from pathlib import Path

from corral.catalog import Catalog, ModelFile
from corral.catalog.filenames import split_parts
from corral.core.errors import InvalidRequestError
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
        self._files: dict[str, ModelFile] = {}
        self._started: dict[Path, Worker] = {}
        self._ready: dict[Path, Worker] = {}
        self._loading: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()
        self._closed = False

    @property
    def files(self) -> list[ModelFile]:
        """Every model that has been loaded, first one first."""
        return list(dict.fromkeys(list(self._files.values())))

    def running(self, model: str) -> Worker | None:
        """Never blocks."""
        file = self._files.get(model)
        worker = self._ready.get(file.path) if file else None
        return worker if worker and worker.alive else None

    def load(self, model: str, *, trusted: bool) -> Worker:
        """Only a trusted name may be a path or start a download."""
        if worker := self.running(model):
            return worker
        file = self._files.get(model) or (self.catalog.resolve if trusted else self.catalog.find)(model)
        with self._lock:
            loading = self._loading[file.path]
        with loading:
            worker = self._ready.get(file.path)
            if not (worker and worker.alive):
                worker = self._start(file)
                worker.load()
                self._ready[file.path] = worker
        self._files[model] = file
        self._files.setdefault(file.name, file)
        return worker

    def _start(self, file: ModelFile) -> Worker:
        draft = self._settings.draft_model
        draft_path = self.catalog.resolve(draft).path if draft else None
        loading = Loading(split_parts(file.path), draft_path, self._cache_folder, self._settings)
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
