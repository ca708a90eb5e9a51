"""Resolves the name that a caller uses to a model's files and the settings that it is loaded with."""

import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from queue import Empty
from typing import Any

from corral.catalog import Catalog, ModelFile, ModelInfo, Progress
from corral.catalog.filenames import model_parts
from corral.catalog.names import untagged
from corral.config.load_spec import LoadSpec
from corral.config.model import Settings
from corral.config.server import Hosting
from corral.core.errors import CorralError, InvalidRequestError, ModelError, ModelNotFoundError
from corral.core.files import Stamp, cache_folder, stamp
from corral.runtime import ipc
from corral.runtime.model_scheduler import ModelSpec
from corral.runtime.threads import Call

log = logging.getLogger(__name__)

# A name's files are checked at most this often, so that most requests of a burst never leave the event loop.
_UNCHECKED_SECONDS = 0.1
# A request waits this long for a new search of the catalog, and then goes on with the model that it had.
_PATIENCE_SECONDS = 0.005
# Orders the changes of settings and the lookups, which no clock could do without ties.
_moments = itertools.count(1)

Identity = tuple[str, Path]
"""A model's name and the file that defines it, which stay the same when its weights or settings change."""
_Key = tuple[str, str]
"""A name as it was asked for: the working folder, which is empty if the name is not trusted, and the name."""


@dataclass(frozen=True)
class NewSettings:
    """What a trial asks for. Its `values` replace those of the last load, and with `reset` the saved ones too."""

    values: Mapping[str, Any]
    reset: bool = False
    save: bool = False


@dataclass(frozen=True)
class ResolvedModel:
    """All that a name stands for: the files, the settings, and the worker that can serve them."""

    file: ModelFile
    spec: LoadSpec
    model: ModelSpec
    """The key for the model scheduler, which is equal for all names that one worker can serve."""
    asked_as: _Key
    overrides: Mapping[str, Any]
    """The settings that were given to `load`. A value of None sets a saved one aside."""
    size_bytes: int
    warnings: tuple[str, ...]
    stamps: Mapping[Path, Stamp]
    """The stamp of each file that a worker reads, whichever flag, keyword or model file names it."""
    orphaned: bool = False
    """Whether the model's files are gone or broken, so that this holds only while it stays loaded."""
    trial: NewSettings | None = None
    """What a load asked for, if `overrides` become the model's only once it has loaded with them."""
    moment: int = 0
    """When the lookup began, among the changes of settings."""

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings that the user chose for this model: the saved ones, and over them those given to `load`."""
        return dict(sorted(_chosen(self.file, self.overrides).items()))

    @property
    def identity(self) -> Identity:
        return _identity(self.file)

    def files_are_unchanged(self) -> bool:
        return all(stamp(path) == seen for path, seen in self.stamps.items())


class ModelResolver:
    """Resolves names through the catalog, and remembers the results until their files change.

    It is safe from any thread. Only a trusted name may be a path.
    """

    def __init__(
        self,
        catalog: Catalog,
        settings: Settings,
        hosting: Hosting,
        home: Path | None,
        is_loaded: Callable[[ResolvedModel], bool],
    ) -> None:
        self._is_loaded = is_loaded
        self._catalog = catalog
        self._settings = settings.given(Settings)
        self._hosting = hosting
        self._cache_folder = cache_folder(home)
        self._resolved: dict[_Key, ResolvedModel] = {}
        self._checked: dict[_Key, float] = {}
        self._served: dict[_Key, ModelFile] = {}
        self._aliases: dict[str, str] = {}
        """The paths that a trusted caller has loaded, by the names under which anyone may now ask for them."""
        self._overrides: dict[Identity, Mapping[str, Any]] = {}
        """The settings of the last trial that each model passed. They hold under each of the model's names."""
        self._changed_at: dict[Identity, int] = {}
        """The moment at which each model's settings last changed. Any earlier result is out of date."""
        self._pinned: ResolvedModel | None = None
        self._default = {name: anchored(name)} if (name := hosting.default_model) else {}

    @property
    def files(self) -> list[ModelFile]:
        """The file of every model that has been loaded, in the order of their first loads."""
        return list({_identity(file): file for file in list(self._served.values())}.values())

    @property
    def present_files(self) -> list[ModelFile]:
        """Those of `files` that have not been removed since. This reads files."""
        return [file for file in self.files if self._pinned or self._catalog.still_has(file)]

    @property
    def shared_settings(self) -> Mapping[str, Any]:
        """The engine's settings, which apply where a model's own files say nothing."""
        return self._settings

    def standing_settings(self, model: ModelFile | ModelInfo) -> Mapping[str, Any]:
        """Return the settings of a plain load: the saved ones, or else the model's own, or else the engine's."""
        return {**self._settings, **model.settings, **model.saved}

    def known(self, name: str, *, trusted: bool) -> ResolvedModel | None:
        """Return what a name resolved to a moment ago, or None if it needs `look_up`. This touches no file."""
        if self._pinned:
            return self.look_up(name, trusted)
        key = _key(name, trusted)
        fresh = time.monotonic() - self._checked.get(key, -math.inf) < _UNCHECKED_SECONDS
        return self._remembered(key) if fresh else None

    def last(self, name: str) -> ResolvedModel | None:
        """Return what a name meant when it was last used."""
        return self._resolved.get(_key(name, trusted=True)) or self._resolved.get(_key(name, trusted=False))

    def look_up(self, name: str, trusted: bool, progress: Progress | None = None) -> ResolvedModel:
        """Resolve a name. This blocks, and may download and convert the model."""
        if self._pinned:
            self._catalog.find(name)
            return self._pinned
        key = _key(name, trusted)
        resolved = self._remembered(key)
        if not resolved or not self._holds(resolved):
            return self._find(key, progress)
        self._checked[key] = time.monotonic()
        if resolved.file.is_current():
            return resolved
        # Its own files are unchanged, but a new one may claim the name. In a large catalog that takes a while to learn.
        self._resolved[key] = replace(resolved, file=_renewed(resolved.file))
        # A name that no longer resolves is looked up again below.
        with suppress(Empty, CorralError, OSError):
            Call(partial(self._find, key)).start().result(_PATIENCE_SECONDS)
        return self._remembered(key) or self._find(key, progress)

    def pin(self, resolved: ResolvedModel, catalog: Catalog) -> None:
        """From now on, resolve every name that `catalog` finds to this model, whatever becomes of its files."""
        self.serve(resolved)
        self._pinned, self._catalog = resolved, catalog

    def _remembered(self, key: _Key) -> ResolvedModel | None:
        resolved = self._resolved.get(key)
        return resolved if resolved and not self.is_outdated(resolved) else None

    def _holds(self, resolved: ResolvedModel) -> bool:
        """Tell whether an earlier result is still good, as far as the model's own files go."""
        is_usable = self._is_loaded(resolved) if resolved.orphaned else resolved.files_are_unchanged()
        return is_usable and _renewed(resolved.file).is_current()

    def _find(self, key: _Key, progress: Progress | None = None) -> ResolvedModel:
        """Resolve a name afresh. A model that is loaded outlasts the loss of its files."""
        folder, name = key
        old, moment = self._resolved.get(key), next(_moments)
        try:
            file = self._file(name, bool(folder), progress)
            resolved = replace(
                self._build(file, key, self._overrides.get(_identity(file), {})), moment=moment
            )
            if old and old.overrides == resolved.overrides and old.file == resolved.file:
                _check_none_is_gone(old.stamps)
            _check_files_can_be_opened()
        except CorralError as error:
            _check_files_can_be_opened()
            if not (old and self._is_loaded(old)):
                self._resolved.pop(key, None)
                if isinstance(error, ModelNotFoundError):
                    self._served.pop(key, None)
                raise
            resolved = _orphan(old, error)
        if old and old.model != resolved.model:
            self._checked.clear()  # Otherwise the model's other names would bring the old one back.
        self._resolved[key], self._checked[key] = resolved, time.monotonic()
        return resolved

    def for_trial(self, resolved: ResolvedModel, new: NewSettings) -> ResolvedModel:
        """Return a model with settings that come before all others. Nothing changes until `serve` is given it."""
        overrides = self._overrides_after(resolved.file, new)
        built = self._build(resolved.file, resolved.asked_as, overrides)
        return replace(built, trial=new, moment=resolved.moment)

    def renew_trial(self, resolved: ResolvedModel, new: NewSettings) -> ResolvedModel:
        """Put a trial's settings on top of any that were loaded or saved while it waited. This reads a small file."""
        file = self._catalog.saved_settings.add_to_file(resolved.file)
        if file.saved == resolved.file.saved and self._overrides_after(file, new) == resolved.overrides:
            return resolved
        return self.for_trial(replace(resolved, file=file), new)

    def _overrides_after(self, file: ModelFile, new: NewSettings) -> Mapping[str, Any]:
        if new.reset:
            return {**dict.fromkeys(file.saved), **new.values}
        return new.values or self._overrides.get(_identity(file), {})

    def is_outdated(self, resolved: ResolvedModel) -> bool:
        """Tell whether a model's settings have changed since it was resolved. This touches no file."""
        return resolved.moment < self._changed_at.get(resolved.identity, 0)

    def save(self, resolved: ResolvedModel) -> None:
        """Save the settings of a trial that has loaded. This blocks."""
        self._catalog.saved_settings.write(resolved.file, resolved.chosen)
        self._changed_at[resolved.identity] = next(_moments)

    def forget_overrides(self, identity: Identity) -> None:
        if self._overrides.pop(identity, None):
            self._changed_at[identity] = next(_moments)

    def forget(self, name: str) -> None:
        """Stop serving a model that was removed, so that a request for it does not download it again."""
        for key, file in list(self._served.items()):
            if file.name == name:
                del self._served[key]
                self._aliases.pop(key[1], None)
        self._aliases.pop(name, None)
        self.recheck()

    def recheck(self) -> None:
        """Make the next request for each name look at the files again."""
        self._checked.clear()

    def serve(self, resolved: ResolvedModel) -> ResolvedModel:
        """Record that a model has loaded, and return it as it is in force. A trial's settings are kept."""
        folder, name = key = resolved.asked_as
        if resolved.trial:
            self._overrides[resolved.identity] = {} if resolved.trial.save else resolved.overrides
            self._changed_at[resolved.identity] = moment = next(_moments)
            resolved = self._resolved[key] = replace(resolved, trial=None, moment=moment)
            self._checked.pop(key, None)
        is_new, self._served[key] = key not in self._served, resolved.file
        if folder and is_new:
            self._lend(resolved, anchored(name, folder))
        return resolved

    def _lend(self, resolved: ResolvedModel, place: str) -> None:
        """Let untrusted callers reach a model that a trusted one has loaded, by the same name or by its own."""
        for name in (resolved.asked_as[1], resolved.file.name):
            key = _key(name, trusted=False)
            if key not in self._served and self._aliases.setdefault(name, place) == place:
                self._resolved[key] = replace(resolved, asked_as=key)

    def _file(self, name: str, trusted: bool, progress: Progress | None) -> ModelFile:
        alias = self._aliases.get(name) or self._aliases.get(untagged(name)) or self._default.get(name)
        if not (trusted or alias):
            return self._catalog.find(name, download=self._hosting.allow_downloads, progress=progress)
        if trusted:
            try:
                return self._catalog.resolve(name, progress)
            except ModelNotFoundError:
                # Only a model's own name holds in every working folder; a relative path does not.
                lent = self._resolved.get(_key(name, trusted=False))
                if not (name in self._default or (lent and lent.file.name == name)):
                    raise
        return self._catalog.resolve(alias or name, progress)

    def _build(self, file: ModelFile, key: _Key, overrides: Mapping[str, Any]) -> ResolvedModel:
        own = dict(file.settings)
        beside = own.pop("mmproj") if file.paired else None
        chosen = _chosen(file, overrides)
        # No worker needs this one, and as a part of the key a change to it would load the model again.
        keep_alive = chosen.pop("keep_alive", None)
        try:
            settings = Settings.from_keywords({**self._settings, **own, **chosen})
        except InvalidRequestError as error:
            if saved := sorted(file.saved.keys() - overrides.keys()):
                raise InvalidRequestError(f"{error}. {self._saved_in(file, saved)}.") from None
            raise
        draft = self._catalog.resolve(settings.draft_model).path if settings.draft_model else None
        projector = beside if settings.mmproj is None else settings.mmproj
        mmproj = Path(projector) if projector else None
        spec = LoadSpec(
            model_parts(file.path),
            file.kind,
            draft,
            self._cache_folder,
            settings,
            mmproj,
            file.reference,
            file.trusts_code,
            tuple(model_parts(file.mtp_head)) if file.mtp_head else (),
        )
        # Settings that cannot be packed must fail here, and not on whichever thread starts the worker.
        ipc.pack_input(ipc.LoadModel(spec, 0))
        if keep_alive is None:
            keep_alive = math.inf if settings.keep_alive is None else settings.keep_alive
        stamps = {path: stamp(path) for path in spec.files}
        model = ModelSpec(repr((spec, file.revision, [*stamps.values()])), keep_alive)
        warnings = (*file.warnings, *self._overruled(file, own, overrides))
        return ResolvedModel(file, spec, model, key, overrides, sum(map(_size, spec.parts)), warnings, stamps)

    def _overruled(
        self, file: ModelFile, own: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> Iterator[str]:
        """Warn of each of the engine's settings that the model's own file, or its saved settings, overrule."""

        def differing(values: Mapping[str, Any]) -> set[str]:
            return {name for name, value in self._settings.items() if values.get(name, value) != value}

        if names := sorted(differing(own) - _chosen(file, overrides).keys()):
            yield (
                f"{file.source or file.path} has its own {', '.join(names)}, which comes before any flag or "
                "keyword. To change that, edit the file."
            )
        if names := sorted(differing(file.saved) - overrides.keys()):
            yield (
                f"{self._saved_in(file, names)}, and comes before any flag or keyword. To change that, delete "
                "that file."
            )

    def _saved_in(self, file: ModelFile, names: list[str]) -> str:
        return f"A setting of {file.name} ({', '.join(names)}) is saved in {self._catalog.saved_settings.path_of(file)}"


def _chosen(file: ModelFile, overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in {**file.saved, **overrides}.items() if value is not None}


def _renewed(file: ModelFile) -> ModelFile:
    return replace(file, found_at=time.monotonic())


def _check_none_is_gone(stamps: Mapping[Path, Stamp]) -> None:
    for path, seen in stamps.items():
        if seen and not stamp(path):
            raise ModelError(f"{path} is gone. Put it back, or load the model without it.")


def _check_files_can_be_opened() -> None:
    """Raise if the process has no descriptor left. The catalog then takes good files for broken, or skips them."""
    os.close(os.open(os.devnull, os.O_RDONLY))


def _orphan(resolved: ResolvedModel, error: CorralError) -> ResolvedModel:
    if not resolved.orphaned:
        log.warning("%s stays as it was loaded: %s", resolved.file.name, error)
    return replace(resolved, file=_renewed(replace(resolved.file, watched={})), orphaned=True)


def _identity(file: ModelFile) -> Identity:
    return file.name, file.source or file.path


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # The worker reports the missing file.
        return 0


def anchored(name: str, folder: str = "") -> str:
    """Return a name that means the same in any working folder. It may be a folder with `:quant` after it."""
    path = os.path.abspath(os.path.join(folder, name))  # noqa: PTH100, PTH118 (these never raise)
    is_path = os.path.lexists(path) or (":" in name and os.path.lexists(path.rpartition(":")[0]))
    return path if is_path else name


def _key(name: str, trusted: bool) -> _Key:
    """Make the key of a name. A trusted one may be a relative path, which means another file in each folder."""
    try:
        return (os.getcwd() if trusted else ""), name  # noqa: PTH109 (this runs for every request)
    except FileNotFoundError:
        return os.sep, name
