"""Turns what a user calls a model into a file."""

import os
from collections.abc import Sequence
from pathlib import Path

from corral.catalog import folders
from corral.catalog.candidate import Candidate
from corral.catalog.model import ModelFile, ModelInfo
from corral.catalog.progress import Progress
from corral.core.errors import ModelNotFoundError


class Catalog:
    def __init__(
        self, home: Path | None = None, models_dirs: Sequence[Path] = (), progress: Progress | None = None
    ) -> None:
        self._models_dirs = [folder.absolute() for folder in models_dirs]

    def resolve(self, model: str) -> ModelFile:
        return self._locate(model).check()

    def find(self, name: str) -> ModelFile:
        return self._named(name).check()

    def describe(self, model: str) -> ModelInfo:
        return self._locate(model).describe()

    def remove(self, name: str) -> int:
        raise ModelNotFoundError(f"Corral has stored no model named {name!r}; see `corral list`.")

    def _locate(self, model: str) -> Candidate:
        path = Path(model).expanduser().absolute()
        if not os.path.lexists(path):
            return self._named(model)
        return folders.folder_candidate(path, None) if path.is_dir() else folders.file_candidate(path)

    def _named(self, name: str) -> Candidate:
        for candidate in self._candidates():
            if candidate.name == name:
                return candidate
        raise ModelNotFoundError(f"No model is named {name!r}; see `corral list`.")

    def _candidates(self) -> Sequence[Candidate]:
        return [folders.file_candidate(p) for folder in self._models_dirs for p in folders.gguf_files(folder)]

    def list(self) -> list[ModelInfo]:
        return [candidate.describe() for candidate in self._candidates()]
