"""Turns what a user calls a model into a file."""

import builtins
import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from corral.catalog import folders, names
from corral.catalog.discovery import is_model_file, read_model_file, scan
from corral.catalog.filenames import choose_label, only_label
from corral.catalog.hub.source import RemoteSource, repository_source
from corral.catalog.hub.store import Store
from corral.catalog.model import Candidate, ModelFile, ModelInfo
from corral.catalog.progress import Progress
from corral.catalog.user_models import UserModels
from corral.catalog.weights.summary import HeaderCache
from corral.config import backends
from corral.config.model import Settings
from corral.core.errors import InvalidRequestError, ModelNotFoundError
from corral.core.files import home_folder


class Catalog:
    """The models on this machine and those that can be fetched. Safe from many threads and processes."""

    def __init__(
        self,
        home: Path | None = None,
        models_dirs: Sequence[Path] = (),
        progress: Progress | None = None,
        settings: Settings | None = None,
    ) -> None:
        """Each of `models_dirs` is a folder of models, or one model file. `settings` say which backends there are."""
        settings = settings or Settings()
        self._external = backends.declared(settings.external_grpc_backends)
        asked = settings.backend or ""
        self._converts = asked in self._external or backends.demanded(asked) != backends.TRANSFORMERS
        self.home = folders.absolute(home_folder(home))
        self._store = Store(self.home / "store")
        self._created = UserModels(self.home / "created", self._external)
        self._seen = HeaderCache(self.home / "headers.cache")
        self._models_dirs = [*dict.fromkeys(map(folders.absolute, models_dirs))]
        self._progress = progress
        for place in self._models_dirs:
            if not os.access(place, os.R_OK) or not (place.is_dir() or is_model_file(place)):
                raise InvalidRequestError(
                    f"{place} is not a readable folder or model file; name one that holds models."
                )

    def resolve(self, model: str, progress: Progress | None = None) -> ModelFile:
        """For a trusted caller: a file, a folder, a listed name or `owner/repo[:quant]`. May download."""
        place = self._locate(model)
        if not self._converts and (origin := place if isinstance(place, RemoteSource) else place.origin):
            place = self._locate(f"{origin.source}:{backends.SAFETENSORS}")
        return self._fetched(place, progress).check()

    def find(self, name: str, *, download: bool = False, progress: Progress | None = None) -> ModelFile:
        """For a name from the network: what `list` shows, and never a path.

        Only `download` lets it fetch a repository, or the weights that a model file asks for.
        """
        place = names.named(name, self._candidates()) or (repository_source(name) if download else None)
        if place is None:
            raise self._unknown(name, "No model is named")
        if download or isinstance(place, RemoteSource):
            return self._fetched(place, progress).check()
        return self._as_it_is(place).check()

    def list(self) -> builtins.list[ModelInfo]:
        infos = [self._as_it_is(candidate).describe(self._seen) for candidate in self._candidates()]
        self._seen.save()
        return sorted(infos, key=lambda info: info.name.casefold())

    def describe(self, model: str) -> ModelInfo:
        """Takes what `resolve` does, but never downloads or converts."""
        place = self._locate(model)
        if isinstance(place, Candidate):
            return self._as_it_is(place).describe(self._seen)
        if stored := self._store.lookup(place):
            return stored.describe(self._seen)
        source = f"{place.source}:{place.quant}" if place.quant else place.source
        raise ModelNotFoundError(f"{model} is not stored here yet; run `corral pull {source}`.")

    def create(self, name: str, base: str | ModelInfo, /, **values: Any) -> ModelFile:
        """Lists a copy of the listed model `base`, with `values` over its settings and defaults.

        The weights are not copied. Some settings name files, so `values` must come from a trusted caller.
        """
        other = names.named(name, self._candidates())
        if other and names.identity(other.name) == names.identity(name) and not other.created:
            raise InvalidRequestError(f"{other.place} already has the name {name}; choose another.")
        self._created.write(name, self.find(base) if isinstance(base, str) else base, values)
        return self.find(name)

    def remove(self, name: str) -> int:
        """Deletes a model that Corral stored or created, or an unfinished download. Returns the bytes freed."""
        if (created := names.named(name, self._created.candidates())) and created.source:
            size_bytes = created.source.stat().st_size
            created.source.unlink(missing_ok=True)
            return size_bytes
        if model := names.named(name, self._store.candidates()):
            return self._remove_stored(model.origin or RemoteSource(model.name), model)
        place = self._locate(name)
        if isinstance(place, Candidate):
            raise InvalidRequestError(
                f"{place.source or place.path} is named as a file of your own; Corral deletes only models that it "
                "stored, by their names in `corral list`."
            )
        model = self._store.lookup(place, stale=True)
        if model or self._store.has_unfinished(place):
            return self._remove_stored(place, model)
        if folder := place.folder or place.snapshot:
            raise InvalidRequestError(f"{folder} is your own folder; Corral deletes only what it stored.")
        raise self._unknown(name, "No stored model is named")

    def _remove_stored(self, origin: RemoteSource, model: Candidate | None) -> int:
        """A created model holds only the path of its weights, which even a new pull would not bring back."""
        if model and (users := [one.name for one in self._created.candidates() if one.path == model.path]):
            raise InvalidRequestError(
                f"{', '.join(users)} would lose the weights of {model.name}; delete that first."
            )
        return self._store.remove(origin, model)

    def _fetched(self, place: Candidate | RemoteSource, progress: Progress | None) -> Candidate:
        if isinstance(place, RemoteSource):
            return self._store.lookup(place) or self._pull(place, progress or self._progress)
        if place.wanted and not place.problem:
            return replace(place, path=self._fetched(place.wanted, progress).path)
        return place

    def _as_it_is(self, model: Candidate) -> Candidate:
        if model.problem or not model.wanted:
            return model
        if stored := self._store.lookup(model.wanted):
            return replace(model, path=stored.path)
        remedy = f"run `corral pull {model.source}:{model.name}`"
        return replace(
            model, problem=f"{model.place} needs {model.wanted.name}, which is not stored here; {remedy}."
        )

    def _pull(self, origin: RemoteSource, progress: Progress | None) -> Candidate:
        # These bring in NumPy, gguf, huggingface_hub and Rich, none of which a model on disk needs.
        from corral.catalog.hub.pull import pull
        from corral.catalog.progress import progress_on_stderr

        with contextlib.nullcontext(progress) if progress else progress_on_stderr() as shown:
            return pull(self._store, origin, shown)

    def _locate(self, model: str) -> Candidate | RemoteSource:
        """A path comes first, then a listed name, then a repository."""
        if model and os.path.lexists(path := folders.absolute(model)):
            return self._at(path, None)
        name, colon, quant = model.rpartition(":")
        if not (colon and name and quant):
            name, quant = model, ""
        path = folders.absolute(name)
        if quant and (os.path.isdir(path) or (is_model_file(path) and os.path.exists(path))):  # noqa: PTH110, PTH112
            return self._at(path, quant)

        candidates = self._candidates()
        listed = names.named(model, candidates)
        maker = listed or names.named(name, candidates)
        origin = maker and maker.origin
        if origin and (folder := origin.folder or origin.snapshot) and folders.has_safetensors(folder):
            if quant == backends.SAFETENSORS:
                return folders.checkpoint_candidate(folder, model)
            return replace(origin, quant=quant or None)
        if place := listed or repository_source(model):
            return place
        raise self._unknown(model, "No file, folder or model is named")

    def _at(self, path: Path, label: str | None) -> Candidate | RemoteSource:
        """`label` chooses among the models in a folder or in a model file."""
        if not is_model_file(path):
            return folders.locate(path, label)
        described = read_model_file(path, self._models_dirs, self._external)
        models = {model.name: model for model in reversed(described)}
        return models[choose_label(str(path), models, label, only_label(models))]

    def _candidates(self) -> Sequence[Candidate]:
        """Everything that `list` shows, in the order of their right to a name."""
        found = scan(self._models_dirs, self._external)
        stored = self._store.candidates()
        converted = {candidate.origin.folder for candidate in stored if candidate.origin}
        borrowed = [
            model for model in found.borrowed if not any(own.answers_to(model.name) for own in stored)
        ]
        unconverted = [model for model in found.unconverted if model.path not in converted]
        described = [*found.described, *self._created.candidates()]
        return names.distinct([*described, *found.files, *stored, *borrowed, *unconverted])

    def _unknown(self, name: str, opening: str) -> ModelNotFoundError:
        return names.unknown(name, opening, self._candidates())
