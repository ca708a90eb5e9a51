"""Brings a model into the store: downloads it, converts it, or both."""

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
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx  # type: ignore[attr-defined]

from corral.catalog import folders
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
from corral.catalog.hub.source import RemoteSource
from corral.catalog.hub.store import MANIFEST, Manifest, Store
from corral.catalog.model import Candidate
from corral.catalog.progress import Progress, Step
from corral.catalog.weights import checkpoints
from corral.catalog.weights.summary import read_model
from corral.config.backends import CONFIG, SAFETENSORS
from corral.core import extras
from corral.core.errors import CorralError, DownloadError, ModelError, ModelNotFoundError

# MERGED: Lists and downloads the files of a Hugging Face repository.
# MERGED:
# MERGED: huggingface_hub supplies the addresses, the token and the HTTP client. Its own download is not used, because
# MERGED: it starts again from nothing after an interruption.


# All three are public, but are exported lazily, which mypy cannot follow.


_SECONDS_BEFORE_RETRIES = (0.5, 2.0)
_SHA256 = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class _Transfer:
    name: PurePosixPath
    url: str
    size_bytes: int
    etag: str
    path: Path

    @property
    def part(self) -> Path:
        return self.path.with_name(self.path.name + ".part")

    def held_bytes(self) -> int:
        return next((path.stat().st_size for path in (self.path, self.part) if path.exists()), 0)


class Repository:
    """One commit of a repository, so that its files belong together even if it changes meanwhile."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        with self._failures():
            info = HfApi(self._endpoint).model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if not info.sha:
            raise self._not_a_hub()
        self.commit = info.sha
        paths = (PurePosixPath(file.rfilename) for file in info.siblings or ())
        self.files = [path for path in paths if _stays_inside(path)]

    def download(
        self, names: Sequence[PurePosixPath], folder: Path, report: Callable[[int, int], None]
    ) -> list[Path]:
        """Carries on from what `folder` holds of this commit. A file gets its name only once it is whole."""
        for name in names:
            if name not in self.files:
                raise DownloadError(f"{self.name} lacks its file {name}; use another repository.")
        with self._failures():
            transfers = [self._plan(name, folder) for name in names]
            total_bytes = sum(transfer.size_bytes for transfer in transfers)
            _check_room(folder, total_bytes - sum(transfer.held_bytes() for transfer in transfers))
            done_bytes = 0
            for transfer in transfers:
                if not transfer.path.exists():
                    for held_bytes in self._fetch(transfer):
                        report(done_bytes + held_bytes, total_bytes)
                    self._finish(transfer)
                done_bytes += transfer.size_bytes
        return [transfer.path for transfer in transfers]

    def _plan(self, name: PurePosixPath, folder: Path) -> _Transfer:
        url = hf_hub_url(self.name, str(name), revision=self.commit, endpoint=self._endpoint)
        file = get_hf_file_metadata(url, endpoint=self._endpoint, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if file.size is None:
            raise self._not_a_hub()
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return _Transfer(name, url, file.size, file.etag or "", folder / name)

    def _fetch(self, transfer: _Transfer) -> Iterator[int]:
        """Yields the bytes held so far. Gives up only when several tries in a row get no further."""
        transfer.part.touch()
        waits, furthest = iter(_SECONDS_BEFORE_RETRIES), transfer.held_bytes()
        while transfer.held_bytes() < transfer.size_bytes:
            try:
                yield from self._stream(transfer)
                return
            except httpx.TransportError:
                if transfer.held_bytes() > furthest:
                    waits, furthest = iter(_SECONDS_BEFORE_RETRIES), transfer.held_bytes()
                if (seconds := next(waits, None)) is None:
                    raise
                time.sleep(seconds)

    def _stream(self, transfer: _Transfer) -> Iterator[int]:
        headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
        if start := transfer.held_bytes():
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
        intact = transfer.held_bytes() == transfer.size_bytes
        # The tag of a large file is its SHA-256.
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
    def _failures(self) -> Iterator[None]:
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
            raise self._refused(error) from error
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise DownloadError(
                f"Cannot download {self.name} from {self._endpoint} ({str(error) or type(error).__name__}); "
                "check the network and try again: the download resumes."
            ) from error
        except json.JSONDecodeError as error:
            raise self._not_a_hub() from error

    def _refused(self, error: HfHubHTTPError) -> CorralError:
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

    def _not_a_hub(self) -> DownloadError:
        return DownloadError(
            f"{self._endpoint} does not answer as a model hub; check HF_ENDPOINT and any proxy."
        )


def _stays_inside(path: PurePosixPath) -> bool:
    return not path.is_absolute() and ".." not in path.parts and not re.search(r"[\\:\0]", str(path))


def _check_room(folder: Path, needed_bytes: int) -> None:
    if needed_bytes > 0 and needed_bytes > (free_bytes := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"it needs {needed_bytes:,} more bytes and {free_bytes:,} are free")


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
