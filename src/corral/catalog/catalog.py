"""`Catalog`, the entry point that lists, resolves, creates and removes models."""

import builtins
import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from corral.catalog import folders, names
from corral.catalog.discovery import is_model_file, read_model_file, scan
from corral.catalog.fit import Capacity
from corral.catalog.hub.source import RemoteSource, repository_source
from corral.catalog.hub.store import ModelStore
from corral.catalog.hub.workspaces import OnWait
from corral.catalog.labels import choose_label, only_label
from corral.catalog.model import Candidate, ModelFile, ModelInfo
from corral.catalog.progress import Progress
from corral.catalog.saved_settings import SavedSettings
from corral.catalog.user_models import UserModels
from corral.catalog.weights.summary import HeaderCache
from corral.config import backends
from corral.config.model import Settings
from corral.core.errors import CorralError, InvalidRequestError, ModelNotFoundError
from corral.core.files import home_folder, stamp


class Catalog:
    """The models on this machine, and those that can be downloaded from Hugging Face.

    A catalog never loads a model: it reads only headers and settings files. Many threads and processes may
    use the same home at once.

        catalog = Catalog(models_dirs=[Path("~/models")])
        [info.name for info in catalog.list()]
        catalog.resolve("HuggingFaceTB/SmolLM2-135M-Instruct").path
    """

    def __init__(
        self,
        home: Path | None = None,
        models_dirs: Sequence[Path] = (),
        progress: Progress | None = None,
        settings: Settings | None = None,
        capacity: Callable[[], Capacity] | None = None,
    ) -> None:
        """Open the catalog, which writes nothing yet.

        `home` is where Corral keeps what it downloads, converts and creates. It defaults to `CORRAL_HOME`, or
        else to the platform's data folder. Each of `models_dirs` is a folder of models or one model file, and
        is only ever read. `progress` is called with a `Step` during downloads and conversions; without it,
        progress goes to stderr. Of `settings`, only `backend` and `external_grpc_backends` matter here.
        `capacity` measures the machine, so that a download with no quant takes the best that fits.
        """
        settings = settings or Settings()
        self._external = backends.parse_external(settings.external_grpc_backends)
        backend = settings.backend or ""
        self._converts = backend in self._external or backends.builtin_for(backend) != backends.TRANSFORMERS
        self.home = folders.absolute(home_folder(home))
        """The absolute path of the folder that holds the model store, the created models and the header cache."""
        self._store = ModelStore(self.home / "store")
        self.workspaces = self._store.workspaces
        """The folders that hold unfinished downloads."""
        self._user_models = UserModels(self.home / "created", self._external)
        self.saved_settings = SavedSettings(self.home / "settings")
        """The load settings that the user saved for each model."""
        self._header_cache = HeaderCache(self.home / "headers.cache")
        self._models_dirs = [*dict.fromkeys(map(folders.absolute, models_dirs))]
        self._progress, self._capacity = progress, capacity
        for place in self._models_dirs:
            if not os.access(place, os.R_OK) or not (place.is_dir() or is_model_file(place)):
                raise InvalidRequestError(
                    f"{place} is not a readable folder or model file; name one that holds models."
                )

    def resolve(self, model: str, progress: Progress | None = None) -> ModelFile:
        """Return a model that is ready to load, after downloading or converting it if need be.

        `model` is tried as the path of a file or folder, then as a listed name, then as `owner/repo[:quant]`.
        It can reach any path, so it must come from a trusted caller; use `find` for other names. `progress`
        replaces the catalog's own callback for this call.

        Raises `ModelNotFoundError` for an unknown name, `DownloadError` if fetching fails, and `ModelError`
        if the model is damaged or unsupported.
        """
        place = self._locate(model)
        # With the transformers backend, a checkpoint is run unconverted.
        if not self._converts and (origin := place if isinstance(place, RemoteSource) else place.origin):
            place = self._locate(f"{origin.source}:{backends.SAFETENSORS}")
        return self._check(self._fetch(place, progress))

    def find(self, name: str, *, download: bool = False, progress: Progress | None = None) -> ModelFile:
        """Return the model that `list` shows under `name`, ready to load.

        The name is never treated as a path, so it may come from the network. Nothing is downloaded or
        converted unless `download` is true, which allows fetching `owner/repo[:quant]` or the weights that a
        model file asks for. The errors are those of `resolve`.
        """
        place = names.lookup(name, self._candidates()) or (repository_source(name) if download else None)
        if place is None:
            raise self._not_found(name, "No model is named")
        if download or isinstance(place, RemoteSource):
            return self._check(self._fetch(place, progress))
        return self._check(self._without_fetching(place))

    def list(self) -> builtins.list[ModelInfo]:
        """Describe every model in the models folders and in Corral's home, sorted by name.

        A model that cannot be loaded is listed too, with the reason in its `problem`.
        """
        infos = [self._describe(candidate) for candidate in self._candidates()]
        self._header_cache.save()
        return sorted(infos, key=lambda info: info.name.casefold())

    def describe(self, model: str) -> ModelInfo:
        """Return one model's size, architecture and settings, without downloading or converting anything.

        `model` is a path or a name, as for `resolve`. A damaged model comes back with a `problem`; one that
        is unknown or has not been pulled yet raises `ModelNotFoundError`.
        """
        place = self._locate(model)
        if isinstance(place, Candidate):
            return self._describe(place)
        if stored := self._store.lookup(place):
            return self._describe(stored)
        source = f"{place.source}:{place.quant}" if place.quant else place.source
        raise ModelNotFoundError(f"{model} is not stored here yet; run `corral pull {source}`.")

    def names(self) -> builtins.list[str]:
        """Return the names and short names of the listed models, without reading their files."""
        return sorted({name for model in self._candidates() for name in (model.name, *model.short_names)})

    def names_containing(self, part: str) -> set[str]:
        """Return the listed name of each model whose name or short name holds `part`, in any case."""
        return {
            model.name
            for model in self._candidates()
            if any(part.casefold() in name.casefold() for name in (model.name, *model.short_names))
        }

    def can_locate(self, model: str) -> bool:
        """Return whether `model` is a path, a listed name or a repository's name, be it usable or not."""
        try:
            self._locate(model)
        except CorralError as error:
            return not isinstance(error, names.UnknownNameError)
        return True

    def still_has(self, file: ModelFile) -> bool:
        """Return whether a model that was found earlier still has its weights, and its place in any model file."""
        if not (stamp(file.path) and stamp(file.source or file.path)):
            return False
        if (
            not file.source
            or stamp(file.source) == file.watched.get(file.source)
            or not is_model_file(file.source)
        ):
            return True
        return any(
            model.name == file.name
            for model in read_model_file(file.source, self._models_dirs, self._external)
        )

    def not_found(self, name: str) -> ModelNotFoundError:
        """Return the error for an unknown name, which suggests the nearest one."""
        return self._not_found(name, "No file, folder or model is named")

    def pull_as(self, short_name: str, repository: str) -> None:
        """Download `owner/repo[:quant]` if it is not stored, and let `short_name` mean it until it is removed."""
        origin = repository_source(repository)
        if not origin:
            raise self.not_found(repository)
        self._store.add_short_name(self._fetch(origin, None), names.identity(short_name))

    def create(self, name: str, base: str | ModelInfo | ModelFile, /, **values: Any) -> ModelFile:
        """Save a new model called `name`: the listed model `base`, with `values` over its settings and defaults.

        The weights are not copied. An earlier created model of that name is replaced. Some settings name
        files, so `values` must come from a trusted caller.

            catalog.create("poet", "qwen3", system_prompt="Answer in verse.", temperature=1.1)
        """
        other = names.lookup(name, self._candidates())
        taken = map(names.identity, (other.name, *other.short_names)) if other else ()
        if other and names.identity(name) in taken and not other.is_user_model:
            raise InvalidRequestError(f"{other.location} already has the name {name}; choose another.")
        self._user_models.write(name, self.find(base) if isinstance(base, str) else base, values)
        if other and other.is_user_model:
            self.saved_settings.delete(other)
        return self.find(name)

    def remove(self, name: str) -> int:
        """Delete a model that Corral stored or created, or an unfinished download, and return the bytes freed.

        Raises `InvalidRequestError` for the user's own files, which are never deleted, and for weights that a
        created model still uses.
        """
        return self.removal(name)()

    def removal(self, name: str, on_wait: OnWait = None) -> Callable[[], int]:
        """Make the checks of `remove`, and return a function that does the rest.

        Both wait while a pull from the same repository runs, and call `on_wait` meanwhile.
        """
        if (created := names.lookup(name, self._user_models.candidates())) and created.source:
            return partial(self._remove_created, created, created.source)
        if model := names.lookup(name, self._store.candidates()):
            return self._removal_of_stored(model.origin or RemoteSource(model.name), model, on_wait)
        place = self._locate(name)
        if isinstance(place, Candidate):
            raise InvalidRequestError(
                f"{place.source or place.path} is named as a file of your own; Corral deletes only models that it "
                "stored, by their names in `corral list`."
            )
        model = self._store.lookup(place, stale=True)
        if model or self.workspaces.path_of(place).exists():
            return self._removal_of_stored(place, model, on_wait)
        if folder := place.folder or place.snapshot:
            raise InvalidRequestError(f"{folder} is your own folder; Corral deletes only what it stored.")
        raise self._not_found(name, "No stored model is named")

    def _removal_of_stored(
        self, origin: RemoteSource, model: Candidate | None, on_wait: OnWait
    ) -> Callable[[], int]:
        """Refuse to delete a stored model whose weights a created model uses.

        A created model holds only the path of its weights, and a new pull would store them under another
        path.
        """
        if model and (users := self._user_models.users_of(model.path)):
            raise InvalidRequestError(
                f"{', '.join(users)} would lose the weights of {model.name}; delete that first."
            )
        with self.workspaces.locked(origin, on_wait):
            return partial(self._remove_stored, origin, model, on_wait)

    def _remove_stored(self, origin: RemoteSource, model: Candidate | None, on_wait: OnWait) -> int:
        freed_bytes = self._store.remove(origin, model, on_wait)
        if model:
            self.saved_settings.delete(model)
        return freed_bytes

    def _remove_created(self, model: Candidate, file: Path) -> int:
        size_bytes = file.stat().st_size
        file.unlink(missing_ok=True)
        self.saved_settings.delete(model)
        return size_bytes

    def _check(self, model: Candidate) -> ModelFile:
        return self.saved_settings.add_to_file(model.check())

    def _describe(self, model: Candidate) -> ModelInfo:
        return self.saved_settings.add_to_info(self._without_fetching(model).describe(self._header_cache))

    def _fetch(self, place: Candidate | RemoteSource, progress: Progress | None) -> Candidate:
        """Return a candidate whose weights are on disk, pulling them if the store lacks them."""
        if isinstance(place, RemoteSource):
            return self._store.lookup(place) or self._pull(place, progress or self._progress)
        if place.needs and not place.problem:
            return replace(place, path=self._fetch(place.needs, progress).path)
        return place

    def _without_fetching(self, model: Candidate) -> Candidate:
        """Point a model file's candidate at its stored weights, or give it a `problem` if they are not pulled."""
        if model.problem or not model.needs:
            return model
        if stored := self._store.lookup(model.needs):
            return replace(model, path=stored.path)
        remedy = f"run `corral pull {model.source}:{model.name}`"
        return replace(
            model, problem=f"{model.location} needs {model.needs.name}, which is not stored here; {remedy}."
        )

    def _pull(self, origin: RemoteSource, progress: Progress | None) -> Candidate:
        # These imports load NumPy, gguf, huggingface_hub and Rich, none of which a model on disk needs.
        from corral.catalog.hub.pull import pull
        from corral.catalog.progress import progress_on_stderr

        with contextlib.nullcontext(progress) if progress else progress_on_stderr() as report:
            return pull(self._store, origin, report, self._capacity)

    def _locate(self, model: str) -> Candidate | RemoteSource:
        """Interpret `model` as a path first, then as a listed name, then as a repository."""
        if model and os.path.lexists(path := folders.absolute(model)):
            return self._locate_path(path, None)
        name, colon, quant = model.rpartition(":")
        if not (colon and name and quant):
            name, quant = model, ""
        path = folders.absolute(name)
        if quant and (os.path.isdir(path) or (is_model_file(path) and os.path.exists(path))):  # noqa: PTH110, PTH112
            return self._locate_path(path, quant)

        candidates = self._candidates()
        listed = names.lookup(model, candidates)
        base = listed or names.lookup(name, candidates)
        origin = base.origin if base else None
        # Another quant of a checkpoint that is already on disk needs no download.
        if origin and (folder := origin.folder or origin.snapshot) and folders.has_safetensors(folder):
            if quant == backends.SAFETENSORS:
                return folders.checkpoint_candidate(folder, model)
            return replace(origin, quant=quant or None)
        if place := listed or repository_source(names.on_hub(model)):
            return place
        raise self.not_found(model)

    def _locate_path(self, path: Path, label: str | None) -> Candidate | RemoteSource:
        """Return the model at `path`. `label` chooses among the models in a folder or in a model file."""
        if not is_model_file(path):
            return folders.locate(path, label)
        described = read_model_file(path, self._models_dirs, self._external)
        models = {model.name: model for model in reversed(described)}
        return models[choose_label(str(path), models, label, only_label(models))]

    def _candidates(self) -> Sequence[Candidate]:
        """Return every model that `list` shows. Where names clash, the earlier model keeps the name."""
        found = scan(self._models_dirs, self._external)
        stored = self._store.candidates()
        converted = {candidate.origin.folder for candidate in stored if candidate.origin}
        in_other_stores = [
            model for model in found.in_other_stores if not any(own.has_name(model.name) for own in stored)
        ]
        unconverted = [model for model in found.unconverted if model.path not in converted]
        model_files = [*found.model_files, *self._user_models.candidates()]
        return names.deduplicate([*model_files, *found.gguf_files, *stored, *in_other_stores, *unconverted])

    def _not_found(self, name: str, opening: str) -> ModelNotFoundError:
        return names.not_found_error(name, opening, self._candidates())
