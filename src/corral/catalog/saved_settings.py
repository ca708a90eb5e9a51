"""The load settings that a user has saved for a model, which outlast a restart. docs/formats.md has their format.

They lie in Corral's home, apart from the model, since Corral never writes to a user's own files.
"""

import hashlib
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from corral.catalog.model import Candidate, ModelFile, ModelInfo
from corral.config.model import Settings
from corral.core.errors import DownloadError, ModelError
from corral.core.files import atomic_write, stamp

_Model = Candidate | ModelFile | ModelInfo


class _Content(msgspec.Struct):
    version: Literal[1]
    model: str
    """The model's name, for whoever reads the file."""
    settings: dict[str, Any]


class SavedSettings:
    """A folder with one JSON file for each model that has saved settings."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path_of(self, model: _Model) -> Path:
        """Return the path of a model's file. It goes by what defines the model, since a name may pass to another."""
        identity = f"{model.source}:{model.name}" if model.source else model.path
        return self._folder / f"{hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]}.json"

    def add_to_file(self, model: ModelFile) -> ModelFile:
        """Return a model with its saved settings, and watch their file. Raises `ModelError` if that is damaged."""
        path = self.path_of(model)
        return replace(model, watched={**model.watched, path: stamp(path)}, saved=_read(path))

    def add_to_info(self, model: ModelInfo) -> ModelInfo:
        """Return a description with the model's saved settings, or with a `problem` if their file is damaged."""
        try:
            return model if model.problem else replace(model, saved=_read(self.path_of(model)))
        except ModelError as error:
            return replace(model, problem=str(error))

    def write(self, model: ModelFile, settings: Mapping[str, Any]) -> None:
        """Replace a model's saved settings. With none, delete their file."""
        if not settings:
            self.delete(model)
            return
        content = msgspec.json.encode(_Content(1, model.name, as_json(settings)))
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(self.path_of(model), durable=True) as file:
                file.write(msgspec.json.format(content) + b"\n")
        except OSError as error:
            raise self._write_error(model, error) from error

    def delete(self, model: _Model) -> None:
        try:
            self.path_of(model).unlink(missing_ok=True)
        except OSError as error:
            raise self._write_error(model, error) from error

    def _write_error(self, model: _Model, error: OSError) -> DownloadError:
        return DownloadError(
            f"The settings of {model.name} cannot be saved in {self._folder} ({error.strerror}); check its rights."
        )


def as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings as JSON can hold them. It has no infinity, so a duration without a limit becomes -1."""
    return {name: -1 if value == math.inf else value for name, value in settings.items()}


def _read(path: Path) -> dict[str, Any]:
    try:
        content = msgspec.json.decode(path.read_bytes(), type=_Content)
        return dict(sorted(Settings.from_keywords(content.settings).given(Settings).items()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise ModelError(
            f"The saved settings in {path} cannot be read ({error.strerror}); check its rights."
        ) from None
    except ValueError as error:
        raise ModelError(
            f"The saved settings in {path} are damaged or from a newer Corral ({error}); delete the file, or upgrade."
        ) from None
