"""Turns what a user calls a model into a file."""

import builtins
import contextlib
import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import platformdirs

from corral.catalog import folders
from corral.catalog.candidate import Candidate
from corral.catalog.model import ModelFile, ModelInfo
from corral.catalog.origin import Origin
from corral.catalog.progress import Progress
from corral.catalog.store import Store
from corral.core.errors import InvalidRequestError, ModelNotFoundError

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_MODEL_SUFFIXES = (".gguf", ".bin", ".safetensors")


class Catalog:
    """The models on this machine and those that can be fetched. Safe from many threads and processes."""

    def __init__(
        self, home: Path | None = None, models_dirs: Sequence[Path] = (), progress: Progress | None = None
    ) -> None:
        home_folder = home or os.environ.get("CORRAL_HOME") or platformdirs.user_data_dir("corral", False)
        self._store = Store(folders.absolute(home_folder) / "store")
        self._models_dirs = [folders.absolute(folder) for folder in models_dirs]
        self._progress = progress
        for folder in self._models_dirs:
            if not os.access(folder, os.R_OK) or not folder.is_dir():
                raise InvalidRequestError(f"{folder} is not a readable folder; name one that holds models.")

    def resolve(self, model: str) -> ModelFile:
        """For a trusted caller: a file, a folder, a listed name or `owner/repo[:quant]`. May download."""
        place = self._locate(model)
        if isinstance(place, Origin):
            place = self._store.lookup(place) or self._pull(place)
        return place.check()

    def find(self, name: str) -> ModelFile:
        """For a name from the network: only what `list` shows. Never a path, a download or a conversion."""
        candidate = self._named(name)
        if candidate is None:
            raise self._unknown(name, "No model is named")
        return candidate.check()

    def list(self) -> builtins.list[ModelInfo]:
        return sorted((c.describe() for c in self._candidates()), key=lambda info: info.name.casefold())

    def describe(self, model: str) -> ModelInfo:
        """Takes what `resolve` does, but never downloads or converts."""
        place = self._locate(model)
        if isinstance(place, Candidate):
            return place.describe()
        if stored := self._store.lookup(place):
            return stored.describe()
        source = f"{place.source}:{place.quant}" if place.quant else place.source
        raise ModelNotFoundError(f"{model} is not stored here yet; run `corral pull {source}`.")

    def remove(self, name: str) -> int:
        """Deletes a model that Corral stored, or an unfinished download. Returns the bytes freed."""
        stored = [entry.candidate() for entry in self._store.entries()]
        if model := next((candidate for candidate in stored if candidate.answers_to(name)), None):
            return self._store.remove(model.origin or Origin(model.name), model)
        place = self._locate(name)
        if isinstance(place, Candidate):
            raise InvalidRequestError(
                f"{place.path} is named as a file of your own; Corral deletes only models that it stored, "
                "by their names in `corral list`."
            )
        model = self._store.lookup(place, stale=True)
        if model or self._store.has_unfinished(place):
            return self._store.remove(place, model)
        if place.folder:
            raise InvalidRequestError(
                f"{place.folder} is your own folder; Corral deletes only what it stored."
            )
        raise self._unknown(name, "No stored model is named")

    def _pull(self, origin: Origin) -> Candidate:
        # These bring in NumPy, gguf, huggingface_hub and Rich, none of which a model on disk needs.
        from corral.catalog.progress_bar import progress_on_stderr
        from corral.catalog.pull import pull

        with contextlib.nullcontext(self._progress) if self._progress else progress_on_stderr() as progress:
            return pull(self._store, origin, progress)

    def _locate(self, model: str) -> Candidate | Origin:
        """A path comes first, then a listed name, then a repository."""
        if model and os.path.lexists(path := folders.absolute(model)):
            return folders.locate(path, None)
        name, colon, quant = model.rpartition(":")
        if not (colon and name and quant):
            name, quant = model, ""
        if quant and os.path.isdir(path := folders.absolute(name)):  # noqa: PTH112 (never raises)
            return folders.locate(path, quant)

        listed = self._named(model)
        maker = listed or self._named(name)
        if maker and maker.origin and (folder := maker.origin.folder) and folders.has_safetensors(folder):
            return Origin(str(folder), quant or None)
        if listed:
            return listed
        if _REPOSITORY.fullmatch(name) and not model.lower().endswith(_MODEL_SUFFIXES):
            return Origin(name, quant or None)
        raise self._unknown(model, "No file, folder or model is named")

    def _named(self, name: str) -> Candidate | None:
        return next((candidate for candidate in self._candidates() if candidate.answers_to(name)), None)

    def _candidates(self) -> Sequence[Candidate]:
        """Everything that `list` shows. Where two models have one name, the first has it."""
        files = [
            folders.file_candidate(p) for parent in self._models_dirs for p in folders.gguf_files(parent)
        ]
        stored = [entry.candidate() for entry in self._store.entries()]
        converted = {candidate.origin.folder for candidate in stored if candidate.origin}
        unconverted = [
            folders.unconverted_candidate(folder)
            for parent in self._models_dirs
            for folder in folders.safetensors_folders(parent)
            if folder not in converted
        ]
        owners: dict[str, Candidate] = {}
        candidates = []
        for candidate in dict.fromkeys([*files, *stored, *unconverted]):
            owner = owners.setdefault(candidate.name, candidate)
            clash = f"{candidate.place} has the same name as {owner.place}; rename one of them."
            candidates.append(candidate if owner is candidate else replace(candidate, problem=clash))
        return candidates

    def _unknown(self, name: str, opening: str) -> ModelNotFoundError:
        name = name[:200]  # It may come from the network, at any length.
        names = [candidate.name for candidate in self._candidates()]
        containing = [known for known in names if name and name.casefold() in known.casefold()]
        nearest = difflib.get_close_matches(name, names, n=1) or containing
        hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
        return ModelNotFoundError(
            f"{opening} {name!r}{hint}; see `corral list`, or fetch one with `corral pull owner/repo`."
        )
