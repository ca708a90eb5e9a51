"""Lists and downloads the files of a Hugging Face repository.

huggingface_hub supplies the addresses, the token and the HTTP client. Its own download is not used, because
it starts again from nothing after an interruption.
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

from huggingface_hub import HfApi, constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

# All three are public, but are exported lazily, which mypy cannot follow.
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx  # type: ignore[attr-defined]

from corral.core.errors import CorralError, DownloadError, ModelNotFoundError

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
