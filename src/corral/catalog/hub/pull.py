"""Pulls a model into the store: downloads it from Hugging Face, converts it, or both.

huggingface_hub supplies the URLs, the token and the HTTP client. Its own download function is not used,
because that starts again from nothing after an interruption.
"""

import errno
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from huggingface_hub import HfApi, constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

# All three are public, but are exported lazily, which mypy cannot follow.
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx  # type: ignore[attr-defined]

from corral.catalog import folders
from corral.catalog.convert import Checkpoint, Conversion, is_settings_file
from corral.catalog.filenames import (
    MANIFEST,
    children,
    gguf_first_parts,
    model_stem,
    safetensors_among,
    split_parts,
)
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
from corral.catalog.side_files import is_surely_side_file, pair_side_files, repository_models, side_file_error
from corral.catalog.weights import checkpoints
from corral.catalog.weights.header import read_model_headers
from corral.catalog.weights.summary import summarize
from corral.config.backends import CONFIG, SAFETENSORS
from corral.core import extras
from corral.core.errors import CorralError, DownloadError, ModelError, ModelNotFoundError

_SECONDS_BEFORE_RETRIES = (0.5, 2.0)
_SHA256 = re.compile("[0-9a-f]{64}")

_SUPPORT_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")


def pull(store: ModelStore, origin: RemoteSource, progress: Progress) -> Candidate:
    """Return the stored model for `origin`, after fetching it under the source's lock. An interrupted pull resumes."""
    with store.workspace(origin, lambda: progress(Step(origin.name, "waiting"))) as workspace:
        # The lock's previous holder may have pulled the same model.
        return store.lookup(origin) or _Pull(store, origin, progress, workspace).run()


@dataclass(frozen=True)
class _Transfer:
    """The download of one file."""

    name: PurePosixPath
    url: str
    size_bytes: int
    etag: str
    path: Path

    @property
    def part(self) -> Path:
        """The file that receives the bytes until they are complete and verified."""
        return self.path.with_name(self.path.name + ".part")

    def received_bytes(self) -> int:
        return next((path.stat().st_size for path in (self.path, self.part) if path.exists()), 0)


class _Repository:
    """One commit of a Hugging Face repository, so that the files belong together even if it changes meanwhile."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        with self._translating_errors():
            info = HfApi(self._endpoint).model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if not info.sha:
            raise self._not_a_hub_error()
        self.commit = info.sha
        paths = (PurePosixPath(file.rfilename) for file in info.siblings or ())
        self.files = [path for path in paths if _stays_inside(path)]

    def download(
        self, names: Sequence[PurePosixPath], folder: Path, report: Callable[[int, int], None]
    ) -> list[Path]:
        """Download the named files into `folder`, resuming from what it already holds of this commit.

        A file gets its final name only once it is complete. `report` receives the bytes done and their total.
        """
        for name in names:
            if name not in self.files:
                raise DownloadError(f"{self.name} lacks its file {name}; use another repository.")
        with self._translating_errors():
            transfers = [self._prepare(name, folder) for name in names]
            total_bytes = sum(transfer.size_bytes for transfer in transfers)
            _check_disk_space(folder, total_bytes - sum(transfer.received_bytes() for transfer in transfers))
            done_bytes = 0
            for transfer in transfers:
                if not transfer.path.exists():
                    for received_bytes in self._fetch(transfer):
                        report(done_bytes + received_bytes, total_bytes)
                    self._finish(transfer)
                done_bytes += transfer.size_bytes
        return [transfer.path for transfer in transfers]

    def _prepare(self, name: PurePosixPath, folder: Path) -> _Transfer:
        url = hf_hub_url(self.name, str(name), revision=self.commit, endpoint=self._endpoint)
        file = get_hf_file_metadata(url, endpoint=self._endpoint, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if file.size is None:
            raise self._not_a_hub_error()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return _Transfer(name=name, url=url, size_bytes=file.size, etag=file.etag or "", path=folder / name)

    def _fetch(self, transfer: _Transfer) -> Iterator[int]:
        """Download one file and yield the bytes received so far. Gives up after several tries without progress."""
        transfer.part.touch()
        waits, furthest = iter(_SECONDS_BEFORE_RETRIES), transfer.received_bytes()
        while transfer.received_bytes() < transfer.size_bytes:
            try:
                yield from self._request(transfer)
                return
            except httpx.TransportError:
                if transfer.received_bytes() > furthest:
                    waits, furthest = iter(_SECONDS_BEFORE_RETRIES), transfer.received_bytes()
                if (seconds := next(waits, None)) is None:
                    raise
                time.sleep(seconds)

    def _request(self, transfer: _Transfer) -> Iterator[int]:
        """Make one HTTP request for the rest of a file, and yield the bytes received so far."""
        headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
        if start := transfer.received_bytes():
            headers["Range"] = f"bytes={start}-"
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", transfer.url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            # A server that ignores the range sends the whole file.
            with transfer.part.open("ab" if response.status_code == 206 else "wb") as file:
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    yield file.tell()

    def _finish(self, transfer: _Transfer) -> None:
        """Verify a file's size and checksum, and give it its final name."""
        intact = transfer.received_bytes() == transfer.size_bytes
        # The ETag of a large file is its SHA-256.
        if intact and _SHA256.fullmatch(transfer.etag):
            with transfer.part.open("rb") as file:
                intact = hashlib.file_digest(file, "sha256").hexdigest() == transfer.etag
        if not intact:
            transfer.part.unlink()
            raise DownloadError(
                f"{self.name}/{transfer.name} arrived with the wrong size or checksum; try again."
            )
        transfer.part.rename(transfer.path)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turn the errors of huggingface_hub and of the network into Corral's, each with a remedy."""
        try:
            yield
        except OfflineModeIsEnabled as error:
            raise DownloadError(
                f"{self.name} is not stored here and HF_HUB_OFFLINE is set; unset it to download the model."
            ) from error
        except HFValidationError as error:
            raise ModelNotFoundError(
                f"{self.name} is not a file or a repository's name; check it."
            ) from error
        except HfHubHTTPError as error:
            raise self._http_error(error) from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise DownloadError(
                f"Cannot download {self.name} from {self._endpoint} ({str(error) or type(error).__name__}); "
                "check the network and try again: the download resumes."
            ) from error
        except json.JSONDecodeError as error:
            raise self._not_a_hub_error() from error

    def _http_error(self, error: HfHubHTTPError) -> CorralError:
        status = error.response.status_code
        if isinstance(error, GatedRepoError):
            return DownloadError(
                f"{self.name} is gated; accept its terms at {self._endpoint}/{self.name} and set HF_TOKEN."
            )
        # The hub answers 401 alike for a private repository and for one that does not exist.
        if status in (401, 404):
            return ModelNotFoundError(
                f"{self.name} is not found at {self._endpoint}; "
                "check the name, or set HF_TOKEN if it is private."
            )
        remedy = (
            "check the name, or set HF_TOKEN to a token that may read it"
            if status == 403
            else "try again later"
        )
        return DownloadError(f"{self._endpoint} refused {self.name} with HTTP {status}; {remedy}.")

    def _not_a_hub_error(self) -> DownloadError:
        return DownloadError(
            f"{self._endpoint} does not answer as a model hub; check HF_ENDPOINT and any proxy."
        )


@dataclass(frozen=True)
class _Pull:
    """The steps of one pull, which run while the source's lock is held."""

    store: ModelStore
    origin: RemoteSource
    progress: Progress
    workspace: Path

    def run(self) -> Candidate:
        """Convert a local checkpoint, or download a repository's GGUF, or else download its safetensors."""
        if folder := self.origin.folder or self.origin.snapshot:
            revision = folders.fingerprint(folder) if self.origin.folder else folder.name
            return self._convert(Conversion(Checkpoint.at(folder), self.origin.quant), revision)
        repository = _Repository(self.origin.source)
        if self.origin.quant != SAFETENSORS and (models := self._gguf_models(repository)):
            return self._download_gguf(repository, models)
        if any(path.suffix == ".safetensors" for path in repository.files):
            return self._download_and_convert(repository)
        if self.origin.quant != SAFETENSORS and (side_files := gguf_first_parts(repository.files)):
            raise side_file_error(repository.name, side_files[0])
        raise ModelError(f"{repository.name} has no GGUF or safetensors files; use a GGUF version of it.")

    def _gguf_models(self, repository: _Repository) -> dict[str, PurePosixPath]:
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

    def _download_gguf(self, repository: _Repository, models: dict[str, PurePosixPath]) -> Candidate:
        """Download the parts of the chosen model, with its projector and its MTP head if it has them."""
        default = default_label(models)
        label = choose_model(repository.name, models, self.origin.quant, default)
        weights = models[label]

        def is_stored(model: Manifest) -> bool:
            return model.file == weights.name and matching_labels(models, model.quant) == [label]

        if stored := self.store.adopt(self.origin, is_stored):
            return stored
        side = pair_side_files(models.values(), repository.files, in_repository=True)[weights]
        names = [
            part for file in (weights, side.projector, side.mtp_head) if file for part in split_parts(file)
        ]
        folder = self._download_folder(repository)
        files = repository.download(names, folder, self._reporter("downloading"))
        try:
            read_model_headers(files[0])
        except ModelError as error:
            for path in files:
                path.unlink()
            # The user knows the file by its repository, and never sees the workspace.
            raise ModelError(str(error).replace(str(folder), repository.name)) from error
        return self._publish(files, label, default, repository.commit, short_tags(label, models))

    def _download_and_convert(self, repository: _Repository) -> Candidate:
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
        self, repository: _Repository, checkpoint: Checkpoint, is_default: bool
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

    def _download_folder(self, repository: _Repository) -> Path:
        """Return the folder for this commit's files, and delete other commits' files, which cannot be resumed."""
        folder = self.workspace / hashlib.sha256(repository.commit.encode()).hexdigest()[:16]
        for other in children(self.workspace):
            if other != folder and other.is_dir():
                shutil.rmtree(other)
        return folder

    def _reporter(self, action: Literal["downloading", "converting"]) -> Callable[[int, int], None]:
        return lambda done, total: self.progress(Step(self.origin.name, action, done, total))


def _stays_inside(path: PurePosixPath) -> bool:
    """Return whether a file name from the hub cannot lead outside the download folder."""
    return not path.is_absolute() and ".." not in path.parts and not re.search(r"[\\:\0]", str(path))


def _check_disk_space(folder: Path, needed_bytes: int) -> None:
    if needed_bytes > 0 and needed_bytes > (free_bytes := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"it needs {needed_bytes:,} more bytes and {free_bytes:,} are free")


def _is_support_file(path: PurePosixPath) -> bool:
    """Return whether transformers may read this file of a repository for something other than weights."""
    in_reach = len(path.parts) == 1 or re.fullmatch(r"\w*Pooling|additional_chat_templates", path.parts[0])
    return bool(in_reach) and path.suffix in _SUPPORT_SUFFIXES and path.name != MANIFEST
