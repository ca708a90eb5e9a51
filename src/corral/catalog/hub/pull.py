"""Brings a model into the store: downloads it, converts it, or both."""

import hashlib
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from corral.catalog import folders
from corral.catalog.candidate import Candidate
from corral.catalog.convert import Checkpoint, Conversion, is_settings_file
from corral.catalog.filenames import (
    children,
    choose_label,
    default_label,
    gguf_models,
    label_models,
    pair_projectors,
    safetensors_among,
    split_parts,
)
from corral.catalog.hub.repository import Repository
from corral.catalog.hub.source import RemoteSource
from corral.catalog.hub.store import MANIFEST, Manifest, Store
from corral.catalog.progress import Progress, Step
from corral.catalog.weights import checkpoints
from corral.catalog.weights.summary import read_model
from corral.config.backends import CONFIG, SAFETENSORS
from corral.core import extras
from corral.core.errors import ModelError

_SMALL_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")


def pull(store: Store, origin: RemoteSource, progress: Progress) -> Candidate:
    with store.workspace(origin, lambda: progress(Step(origin.name, "waiting"))) as workspace:
        # Whoever held the lock before us may have done the work.
        return store.lookup(origin) or _Pull(store, origin, progress, workspace).run()


@dataclass(frozen=True)
class _Pull:
    store: Store
    origin: RemoteSource
    progress: Progress
    workspace: Path

    def run(self) -> Candidate:
        if folder := self.origin.folder or self.origin.snapshot:
            revision = folders.fingerprint(folder) if self.origin.folder else folder.name
            return self._convert(Conversion(Checkpoint.at(folder), self.origin.quant), revision)
        repository = Repository(self.origin.source)
        if self.origin.quant != SAFETENSORS and (models := gguf_models(repository.files)):
            return self._download_gguf(repository, label_models(models))
        if any(path.suffix == ".safetensors" for path in repository.files):
            return self._download_and_convert(repository)
        raise ModelError(f"{repository.name} has no GGUF or safetensors files; use a GGUF version of it.")

    def _download_gguf(self, repository: Repository, models: dict[str, PurePosixPath]) -> Candidate:
        default = default_label(models)
        by_file = {path.name: label for label, path in models.items()}
        asked = by_file.get(self.origin.quant or "", self.origin.quant)
        label = choose_label(repository.name, models, asked, default)
        projector = pair_projectors(repository.files).get(models[label])
        names = split_parts(models[label]) + ([projector] if projector else [])
        folder = self._downloads(repository)
        files = repository.download(names, folder, self._reporter("downloading"))
        try:
            read_model(files[0])
        except ModelError as error:
            for path in files:
                path.unlink()
            raise ModelError(str(error).replace(str(folder), repository.name)) from error
        return self._publish(files, label, default, repository.commit)

    def _download_and_convert(self, repository: Repository) -> Candidate:
        checkpoint = Checkpoint(self._downloads(repository), repository.name)
        settings = [
            path for path in repository.files if is_settings_file(path) or path.name == checkpoints.AUTOGPTQ
        ]
        try:
            repository.download(settings, checkpoint.folder, lambda _done, _total: None)
            is_default = checkpoints.needs_transformers(checkpoint)
            if self.origin.quant == SAFETENSORS or (is_default and not self.origin.quant):
                model = self._download_checkpoint(repository, checkpoint, is_default)
            else:
                conversion = Conversion(checkpoint, self.origin.quant)
                weights = [PurePosixPath(name) for name in checkpoint.weight_files()]
                repository.download(weights, checkpoint.folder, self._reporter("downloading"))
                model = self._convert(conversion, repository.commit)
        except ModelError:
            # Trying again cannot help, so there is nothing to resume.
            shutil.rmtree(checkpoint.folder, ignore_errors=True)
            raise
        shutil.rmtree(checkpoint.folder)
        return model

    def _download_checkpoint(
        self, repository: Repository, checkpoint: Checkpoint, is_default: bool
    ) -> Candidate:
        checkpoints.kind_of(checkpoint)  # Both refuse before the weights come.
        extras.require(self.origin.name, "transformers")
        small = [path for path in repository.files if _is_small_file(path) and str(path) != CONFIG]
        weights = safetensors_among(path for path in repository.files if len(path.parts) == 1)
        names = [PurePosixPath(CONFIG), *small, *weights]
        files = repository.download(names, checkpoint.folder, self._reporter("downloading"))
        checkpoints.summarize(files[0])
        return self._publish(files, SAFETENSORS, SAFETENSORS if is_default else None, repository.commit)

    def _convert(self, conversion: Conversion, revision: str) -> Candidate:
        path = self.workspace / "model.gguf"
        try:
            conversion.write(path, self._reporter("converting"))
            read_model(path)
            return self._publish([path], conversion.quant, conversion.default_quant, revision)
        finally:
            path.unlink(missing_ok=True)

    def _publish(self, files: list[Path], quant: str, default: str | None, revision: str) -> Candidate:
        manifest = Manifest(
            source=self.origin.source,
            quant=quant,
            default=quant == default,
            file=files[0].name,
            revision=revision,
        )
        return self.store.publish(manifest, files)

    def _downloads(self, repository: Repository) -> Path:
        """The folder for this commit's files. What came from another commit cannot be continued."""
        folder = self.workspace / hashlib.sha256(repository.commit.encode()).hexdigest()[:16]
        for other in children(self.workspace):
            if other != folder and other.is_dir():
                shutil.rmtree(other)
        return folder

    def _reporter(self, action: Literal["downloading", "converting"]) -> Callable[[int, int], None]:
        return lambda done, total: self.progress(Step(self.origin.name, action, done, total))


def _is_small_file(path: PurePosixPath) -> bool:
    """Whether transformers may read this file of a repository, other than for weights."""
    in_reach = len(path.parts) == 1 or re.fullmatch(r"\w*Pooling|additional_chat_templates", path.parts[0])
    return bool(in_reach) and path.suffix in _SMALL_SUFFIXES and path.name != MANIFEST
