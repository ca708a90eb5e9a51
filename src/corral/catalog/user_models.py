"""The model files that Corral itself writes: a name of their own for listed weights, with other settings."""

import hashlib
import re
import uuid
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from corral.catalog import names
from corral.catalog.filenames import children
from corral.catalog.model import Candidate, ModelFile, ModelInfo
from corral.catalog.modelfiles import localai
from corral.config.chat import ChatOptions
from corral.config.model import Settings
from corral.config.options import Options
from corral.core.errors import DownloadError, InvalidRequestError, ModelError

_NAME = re.compile(r"\w[\w.:/-]{0,399}", re.ASCII)


class UserModels:
    def __init__(self, folder: Path, external: Collection[str]) -> None:
        self._folder, self._external = folder, external

    def candidates(self) -> list[Candidate]:
        files = [path for path in children(self._folder) if path.suffix == ".yaml"]
        return [
            replace(model, stored=True, ignores_case=True, aliases=(names.untagged(model.name),))
            for model in localai.models(files, (), self._external)
        ]

    def write(self, name: str, base: ModelFile | ModelInfo, values: Mapping[str, Any]) -> None:
        """The file appears whole, and only if it describes a model that can be used."""
        import yaml  # Not needed to read a folder of GGUF files.

        if not _NAME.fullmatch(name):
            raise InvalidRequestError(
                f"{name[:80]!r} cannot be a model's name; use letters, digits and . _ - : /"
            )
        weights = base.reference.name if base.reference and base.path == base.source else str(base.path)
        keys = {"version": localai.VERSION, "name": name, "model": weights}
        keys |= to_jsonable_python({**base.settings, **base.defaults, **_by_field(values)})
        draft = self._folder / f".{uuid.uuid4().hex}"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_text(yaml.safe_dump(keys, sort_keys=False), encoding="utf-8")
                next(localai.models([draft], (), self._external)).check()
                draft.replace(self._file(name))
            finally:
                draft.unlink(missing_ok=True)
        except ModelError as error:
            raise InvalidRequestError(
                re.sub(rf"{re.escape(str(draft))}(, line \d+)?", name, str(error))
            ) from None
        except OSError as error:
            raise DownloadError(
                f"Cannot write {name} in {self._folder} ({error.strerror}); check its rights."
            ) from error

    def _file(self, name: str) -> Path:
        identity = names.identity(name)
        digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
        return self._folder / f"{re.sub(r'[^a-z0-9]+', '-', identity)[:80]}-{digest}.yaml"


def _by_field(values: Mapping[str, Any]) -> dict[str, Any]:
    settings = Settings.from_keywords(values, Options, ChatOptions).given(Settings)
    taken = {name for spellings in Settings.spellings().values() for name in spellings}
    rest = {name: value for name, value in values.items() if name not in taken}
    options = Options.from_keywords(rest, ChatOptions).given(Options)
    return settings | options | ChatOptions.from_keywords(rest, Options).given(ChatOptions)
