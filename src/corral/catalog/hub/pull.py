"""Pulls a model into the store: downloads it from Hugging Face, converts it, or both."""

import hashlib
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from corral.catalog import folders
from corral.catalog.convert import Checkpoint, Conversion, is_settings_file
from corral.catalog.filenames import (
    MANIFEST,
    children,
    gguf_first_parts,
    model_stem,
    safetensors_among,
)
from corral.catalog.fit import Capacity, best_label
from corral.catalog.hub.repository import Repository
from corral.catalog.hub.source import RemoteSource
from corral.catalog.hub.store import Manifest, ModelStore
from corral.catalog.labels import (
    choose_model,
    default_label,
    is_named,
    label_models,
    matching_labels,
    short_tags,
)
from corral.catalog.model import Candidate
from corral.catalog.progress import Progress, Step
from corral.catalog.side_files import is_surely_side_file, repository_models, side_file_error
from corral.catalog.weights import checkpoints
from corral.catalog.weights.header import read_model_headers
from corral.catalog.weights.summary import summarize
from corral.config.backends import CONFIG, SAFETENSORS
from corral.core import extras
from corral.core.errors import ModelError

_SUPPORT_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")


def pull(
    store: ModelStore, origin: RemoteSource, progress: Progress, capacity: Callable[[], Capacity] | None
) -> Candidate:
    """Return the stored model for `origin`, after fetching it under the source's lock. An interrupted pull resumes."""
    with store.workspaces.pulling(origin, lambda: progress(Step(origin.name, "waiting"))) as workspace:
        # The lock's previous holder may have pulled the same model.
        return store.lookup(origin) or _Pull(store, origin, progress, capacity, workspace).run()


@dataclass(frozen=True)
class _Pull:
    """The steps of one pull, which run while the source's lock is held."""

    store: ModelStore
    origin: RemoteSource
    progress: Progress
    capacity: Callable[[], Capacity] | None
    workspace: Path

    def run(self) -> Candidate:
        """Convert a local checkpoint, or download a repository's GGUF, or else download its safetensors."""
        if folder := self.origin.folder or self.origin.snapshot:
            revision = folders.fingerprint(folder) if self.origin.folder else folder.name
            return self._convert(Conversion(Checkpoint.at(folder), self.origin.quant), revision)
        repository = Repository(self.origin.source)
        if self.origin.quant != SAFETENSORS and (models := self._gguf_models(repository)):
            return self._download_gguf(repository, models)
        if any(path.suffix == ".safetensors" for path in repository.files):
            return self._download_and_convert(repository)
        if self.origin.quant != SAFETENSORS and (side_files := gguf_first_parts(repository.files)):
            raise side_file_error(repository.name, side_files[0])
        raise ModelError(f"{repository.name} has no GGUF or safetensors files; use a GGUF version of it.")

    def _gguf_models(self, repository: Repository) -> dict[str, PurePosixPath]:
        """Return the repository's GGUF models by their labels.

        A file that only looks like a side file is among them if it is asked for by name. Its header then decides.
        """
        models = label_models(repository_models(repository.files))
        tag = self.origin.quant or ""
        for file in gguf_first_parts(repository.files):
            if is_named(file, tag) and not matching_labels(models, tag):
                if is_surely_side_file(file):
                    raise side_file_error(repository.name, file)
                models[model_stem(file)] = file
        return models

    def _download_gguf(self, repository: Repository, models: dict[str, PurePosixPath]) -> Candidate:
        """Download the parts of the chosen model, with its projector and its MTP head if it has them."""
        default = default_label(models)
        if self.capacity and len(models) > 1:
            default = best_label(repository.download_sizes(models), self.capacity())
        label = choose_model(repository.name, models, self.origin.quant, default)
        weights = models[label]

        def is_stored(model: Manifest) -> bool:
            return model.file == weights.name and matching_labels(models, model.quant) == [label]

        if stored := self.store.adopt(self.origin, is_stored):
            return stored
        folder = self._download_folder(repository)
        files = repository.download(
            repository.downloads_of(models)[label], folder, self._reporter("downloading")
        )
        try:
            read_model_headers(files[0])
        except ModelError as error:
            for path in files:
                path.unlink()
            # The user knows the file by its repository, and never sees the workspace.
            raise ModelError(str(error).replace(str(folder), repository.name)) from error
        return self._publish(files, label, default, repository.commit, short_tags(label, models))

    def _download_and_convert(self, repository: Repository) -> Candidate:
        """Download a checkpoint and convert it, or store it unconverted if that is asked for or is the only way."""
        checkpoint = Checkpoint(self._download_folder(repository), repository.name)
        settings = [
            path
            for path in repository.files
            if is_settings_file(path) or path.name == checkpoints.AUTOGPTQ_CONFIG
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
        """Store a checkpoint unconverted. With `is_default`, the repository's name alone will mean it."""
        # These two checks refuse the model before its weights are downloaded.
        checkpoints.kind_of(checkpoint)
        extras.require(self.origin.name, "transformers")
        support = [path for path in repository.files if _is_support_file(path) and str(path) != CONFIG]
        weights = safetensors_among(path for path in repository.files if len(path.parts) == 1)
        names = [PurePosixPath(CONFIG), *support, *weights]
        files = repository.download(names, checkpoint.folder, self._reporter("downloading"))
        summarize(files[0])  # Raises if the weights are damaged.
        return self._publish(files, SAFETENSORS, SAFETENSORS if is_default else None, repository.commit)

    def _convert(self, conversion: Conversion, revision: str) -> Candidate:
        path = self.workspace / "model.gguf"
        try:
            conversion.write(path, self._reporter("converting"))
            read_model_headers(path)
            return self._publish([path], conversion.quant, conversion.default_quant, revision)
        finally:
            path.unlink(missing_ok=True)

    def _publish(
        self, files: list[Path], quant: str, default: str | None, revision: str, tags: Sequence[str] = ()
    ) -> Candidate:
        asked = self.origin.quant or quant
        manifest = Manifest(
            source=self.origin.source,
            quant=quant,
            default=quant == default,
            file=files[0].name,
            revision=revision,
            tags=tuple(sorted({tag.upper() for tag in (*tags, asked)} - {quant.upper()})),
        )
        return self.store.publish(manifest, files)

    def _download_folder(self, repository: Repository) -> Path:
        """Return the folder for this commit's files, and delete other commits' files, which cannot be resumed."""
        folder = self.workspace / hashlib.sha256(repository.commit.encode()).hexdigest()[:16]
        for other in children(self.workspace):
            if other != folder and other.is_dir():
                shutil.rmtree(other)
        return folder

    def _reporter(self, action: Literal["downloading", "converting"]) -> Callable[[int, int], None]:
        return lambda done, total: self.progress(Step(self.origin.name, action, done, total))


def _is_support_file(path: PurePosixPath) -> bool:
    """Return whether transformers may read this file of a repository for something other than weights."""
    in_reach = len(path.parts) == 1 or re.fullmatch(r"\w*Pooling|additional_chat_templates", path.parts[0])
    return bool(in_reach) and path.suffix in _SUPPORT_SUFFIXES and path.name != MANIFEST
