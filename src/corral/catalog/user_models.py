"""The models that `Catalog.create` saves: a new name and other settings for weights that are already listed."""

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from corral.catalog import names
from corral.catalog.filenames import children
from corral.catalog.model import Candidate, ModelFile, ModelInfo
from corral.catalog.modelfiles import localai
from corral.catalog.saved_settings import as_json
from corral.config.chat import ChatOptions
from corral.config.model import Settings
from corral.config.options import Options
from corral.core.errors import DownloadError, InvalidRequestError, ModelError
from corral.core.files import atomic_write

_NAME = re.compile(r"\w[\w.:/-]{0,399}", re.ASCII)


class UserModels:
    """A folder in Corral's home with one YAML model file for each created model."""

    def __init__(self, folder: Path, external: Collection[str]) -> None:
        self._folder, self._external = folder, external

    def candidates(self) -> list[Candidate]:
        files = [path for path in children(self._folder) if path.suffix == ".yaml"]
        return [
            replace(model, stored=True, ignores_case=True, aliases=(names.untagged(model.name),))
            for model in localai.candidates(files, (), self._external)
        ]

    def users_of(self, weights: Path) -> list[str]:
        """Return the names of the created models whose weights are at this path."""
        return [model.name for model in self.candidates() if model.path == weights]

    def write(self, name: str, base: ModelFile | ModelInfo, values: Mapping[str, Any]) -> None:
        """Save a model file atomically, and only if the model that it describes passes `Candidate.check`."""
        import yaml  # Not needed to read a folder of GGUF files.

        if not _NAME.fullmatch(name):
            raise InvalidRequestError(
                f"{name[:80]!r} cannot be a model's name; use letters, digits and . _ - : /"
            )
        weights = base.reference.name if base.reference and base.path == base.source else str(base.path)
        keys = {"version": localai.VERSION, "name": name, "model": weights}
        keys |= to_jsonable_python(
            as_json({**base.settings, **base.saved, **base.defaults, **_by_field(values)})
        )
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._file(name)) as file:
                file.write(yaml.safe_dump(keys, sort_keys=False).encode())
                file.flush()
                self._check(Path(file.name), name)
        except OSError as error:
            raise DownloadError(
                f"Cannot write {name} in {self._folder} ({error.strerror}); check its rights."
            ) from error

    def _check(self, temporary: Path, name: str) -> None:
        """Raise `InvalidRequestError` unless the new file describes a usable model."""
        try:
            next(localai.candidates([temporary], (), self._external)).check()
        except ModelError as error:
            # The user knows the model by its name, and never sees the temporary file.
            location = rf"{re.escape(str(temporary))}(, line \d+)?"
            raise InvalidRequestError(re.sub(location, name, str(error))) from None

    def _file(self, name: str) -> Path:
        """Return the path of a model's file, which is the same for all spellings of its name."""
        identity = names.identity(name)
        digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
        return self._folder / f"{re.sub(r'[^a-z0-9]+', '-', identity)[:80]}-{digest}.yaml"


def _by_field(values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate keyword settings and options, and key them by their field names instead of their aliases."""
    settings = Settings.from_keywords(values, Options, ChatOptions).given(Settings)
    taken = {name for spellings in Settings.spellings().values() for name in spellings}
    rest = {name: value for name, value in values.items() if name not in taken}
    options = Options.from_keywords(rest, ChatOptions).given(Options)
    return settings | options | ChatOptions.from_keywords(rest, Options).given(ChatOptions)
