"""Hugging Face: its search, a repository's files and their downloads, and what to tell the user when it refuses."""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, OfflineModeIsEnabled

# These are public, but are exported lazily, which mypy cannot follow.
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    httpx,
    validate_repo_id,
)

from corral.catalog.filenames import split_parts
from corral.catalog.hub.transfer import Transfer
from corral.catalog.side_files import pair_side_files
from corral.core.errors import CorralError, DownloadError, ModelNotFoundError

_MAX_HITS = 100


class Hit(msgspec.Struct):
    """A repository as the hub's search describes it."""

    id: str
    downloads: int = 0
    gated: bool | str | None = False
    pipeline_tag: str | None = None
    tags: list[str] = []


class HubHeader(msgspec.Struct, frozen=True):
    """What the hub has read from the header of one of a repository's GGUF files."""

    total: int | None = None
    """The number of parameters."""
    context_length: int | None = None
    chat_template: str | None = None


class _File(msgspec.Struct):
    rfilename: str
    size: int | None = None


class _Listing(msgspec.Struct):
    """The hub's description of a repository: its newest commit, and that commit's files."""

    sha: str
    siblings: list[_File] = []
    gguf: Any = None


def search_hub(text: str) -> list[Hit]:
    """Return the most downloaded GGUF repositories whose names hold `text`."""
    fields = [name for name in Hit.__struct_fields__ if name != "id"]
    try:
        found = _get("models", search=text, filter="gguf", sort="downloads", limit=_MAX_HITS, expand=fields)
        return msgspec.json.decode(found, type=list[Hit])
    except OfflineModeIsEnabled as error:
        raise DownloadError("HF_HUB_OFFLINE is set; unset it to search Hugging Face.") from error
    except HfHubHTTPError as error:
        status = error.response.status_code
        remedy = "check HF_TOKEN and HF_ENDPOINT" if status in (401, 403, 404) else "try again later"
        raise DownloadError(f"{_endpoint()} refused the search with HTTP {status}; {remedy}.") from error
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise DownloadError(
            f"Cannot search {_endpoint()} ({str(error) or type(error).__name__}); check the network."
        ) from error
    except msgspec.DecodeError as error:
        raise _not_a_hub_error() from error


class Repository:
    """One commit of a repository, so that the files belong together even if it changes meanwhile."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._endpoint = _endpoint()
        with self._translating_errors():
            validate_repo_id(name)
            listing = msgspec.json.decode(_get(f"models/{name}", blobs=True), type=_Listing)
        self.commit = listing.sha
        self._gguf = listing.gguf
        self._sizes = {PurePosixPath(file.rfilename): file.size or 0 for file in listing.siblings}
        self.files = [path for path in self._sizes if _stays_inside(path)]

    @property
    def header(self) -> HubHeader:
        """What the hub knows of the models. Anyone may upload a strange header, which then tells nothing."""
        try:
            return msgspec.convert(self._gguf, HubHeader)
        except msgspec.ValidationError:
            return HubHeader()

    def downloads_of(self, models: Mapping[str, PurePosixPath]) -> dict[str, list[PurePosixPath]]:
        """Return the files of each labelled GGUF model: its parts, its projector and its MTP head."""
        side = pair_side_files(models.values(), self.files, in_repository=True)
        return {
            label: [
                part
                for file in (weights, side[weights].projector, side[weights].mtp_head)
                if file
                for part in split_parts(file)
            ]
            for label, weights in models.items()
        }

    def download_sizes(self, models: Mapping[str, PurePosixPath]) -> dict[str, int]:
        """Return the bytes that each labelled GGUF model takes to download."""
        return {
            label: sum(self._sizes.get(file, 0) for file in files)
            for label, files in self.downloads_of(models).items()
        }

    def download(
        self, names: Sequence[PurePosixPath], folder: Path, report: Callable[[int, int], None]
    ) -> list[Path]:
        """Download the named files into `folder`, resuming from what it already holds of this commit.

        A file gets its final name only once it is complete. `report` receives the bytes done and their total.
        """
        for name in names:
            if name not in self.files:
                raise DownloadError(f"{self.name} lacks its file {name}; use another repository.")
        folder.mkdir(exist_ok=True)
        with self._translating_errors():
            transfers = [self._prepare(name, folder) for name in names]
            total_bytes, done_bytes = sum(transfer.size_bytes for transfer in transfers), 0
            _check_disk_space(folder, total_bytes - sum(transfer.received_bytes() for transfer in transfers))
            for transfer in transfers:
                with closing(transfer.run()) as progress:
                    for received_bytes in progress:
                        report(done_bytes + received_bytes, total_bytes)
                done_bytes += transfer.size_bytes
        return [transfer.path for transfer in transfers]

    def _prepare(self, name: PurePosixPath, folder: Path) -> Transfer:
        url = hf_hub_url(self.name, str(name), revision=self.commit, endpoint=self._endpoint)
        file = get_hf_file_metadata(url, endpoint=self._endpoint, retry_on_errors=True)
        if file.size is None:
            raise _not_a_hub_error()
        return Transfer(
            name=f"{self.name}/{name}",
            url=url,
            size_bytes=file.size,
            etag=file.etag or "",
            xet=file.xet_file_data,
            path=folder / name,
        )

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
        except msgspec.DecodeError as error:
            raise _not_a_hub_error() from error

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


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


def _get(route: str, **query: object) -> bytes:
    """Ask the hub's API. `HfApi` makes the same requests, but does not wait out a busy hub."""
    response = http_backoff(
        "GET",
        f"{_endpoint()}/api/{route}",
        params=query,
        headers=build_hf_headers(),
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
        retry_on_exceptions=(),  # Without a network, the error should come at once.
    )
    hf_raise_for_status(response)
    return response.content


def _not_a_hub_error() -> DownloadError:
    return DownloadError(f"{_endpoint()} does not answer as a model hub; check HF_ENDPOINT and any proxy.")


def _stays_inside(path: PurePosixPath) -> bool:
    """Return whether a file name from the hub cannot lead outside the download folder."""
    return not path.is_absolute() and ".." not in path.parts and not re.search(r"[\\:\0]", str(path))


def _check_disk_space(folder: Path, needed_bytes: int) -> None:
    if needed_bytes > 0 and needed_bytes > (free_bytes := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"it needs {needed_bytes:,} more bytes and {free_bytes:,} are free")
