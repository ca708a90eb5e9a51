"""Downloads one file from Hugging Face, so that the download resumes after any interruption.

huggingface_hub's `hf_hub_download` cannot be used, because it starts again from nothing. Its parts can: Xet's
parallel transfer has a stream that begins at any byte, and its HTTP client waits out 408, 429 and 5xx.

The unfinished file always holds the start of the real one, so its size is all the state that there is.
"""

import hashlib
import importlib.util
import logging
import re
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

# These are public, but are exported lazily, which mypy cannot follow.
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    XetFileData,
    build_hf_headers,
    hf_raise_for_status,
    http_stream_backoff,
    httpx,
)

from corral.core.errors import DownloadError

log = logging.getLogger(__name__)

# The hub refuses to send more than 50 GB in one response.
_RANGE_BYTES = 8 << 30
_SECONDS_BEFORE_RETRIES = (0.5, 2.0)
_SECONDS_BETWEEN_REPORTS = 0.5
_SHA256 = re.compile("[0-9a-f]{64}")
# Xet's own retries take minutes, while plain HTTP is there to fall back on.
_XET_CONFIG = {"telemetry.enabled": False, "client.retry_max_attempts": 1}

_Chunks = Generator[bytes, None, None]


class _XetError(Exception):
    """Xet's transfer failed. hf_xet's own errors cannot be told from those of the disk."""


@dataclass(frozen=True)
class Transfer:
    """The download of one file to `path`, which exists only once the file is complete and verified."""

    name: str
    """The file's name in messages, with its repository."""
    url: str
    size_bytes: int
    etag: str
    xet: XetFileData | None
    """Where the file is in the hub's Xet storage, if it is there."""
    path: Path

    def received_bytes(self) -> int:
        return next((path.stat().st_size for path in (self.path, self._part) if path.exists()), 0)

    def run(self) -> Generator[int, None, None]:
        """Fetch what is missing of the file, and yield the bytes received so far. Closing this stops it."""
        if self.path.exists():
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._part.touch()
        if self.xet and not constants.HF_HUB_DISABLE_XET and importlib.util.find_spec("hf_xet"):
            yield from self._fetch_by_xet(self.xet)
        yield from self._fetch_by_http()
        if not self._is_intact():
            self._part.unlink()
            raise DownloadError(f"{self.name} arrived with the wrong size or checksum; try again.")
        self._part.rename(self.path)

    @property
    def _part(self) -> Path:
        return self.path.with_name(self.path.name + ".part")

    def _fetch_by_xet(self, xet: XetFileData) -> Iterator[int]:
        """Fetch the rest of the file through Xet, for as long as each try gets further."""
        while (start := self.received_bytes()) < self.size_bytes:
            cause = "it sent nothing"
            try:
                yield from self._append(_xet_chunks(xet, start, self.size_bytes))
            except _XetError as error:
                cause = str(error)
            if self.received_bytes() == start:
                log.warning("%s comes by plain HTTP, since Xet failed: %s", self.name, cause)
                return

    def _fetch_by_http(self) -> Iterator[int]:
        """Fetch the rest of the file range by range. This gives up after several tries that get no further."""
        waits = iter(_SECONDS_BEFORE_RETRIES)
        while (start := self.received_bytes()) < self.size_bytes:
            failure: Exception = httpx.ReadError("the response was empty")
            try:
                yield from self._append(
                    _http_chunks(self.url, start, min(start + _RANGE_BYTES, self.size_bytes))
                )
            except httpx.TransportError as error:
                failure = error
            if self.received_bytes() > start:
                waits = iter(_SECONDS_BEFORE_RETRIES)
            elif (seconds := next(waits, None)) is not None:
                time.sleep(seconds)
            else:
                raise failure

    def _append(self, chunks: _Chunks) -> Iterator[int]:
        with closing(chunks), self._part.open("ab") as file:
            for chunk in chunks:
                file.write(chunk)
                yield file.tell()

    def _is_intact(self) -> bool:
        if self.received_bytes() != self.size_bytes:
            return False
        # A large file's ETag is its SHA-256. That of a small file is its id in Git, which may be a SHA-256 too.
        prefixes = (b"", b"blob %d\0" % self.size_bytes)
        return not _SHA256.fullmatch(self.etag) or any(self._sha256(each) == self.etag for each in prefixes)

    def _sha256(self, prefix: bytes) -> str:
        with self._part.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.sha256(prefix)).hexdigest()


def _xet_chunks(xet: XetFileData, start: int, size_bytes: int) -> _Chunks:
    """Yield a file's bytes from `start` on, in order, while Xet fetches ahead on many connections.

    A read of Xet's stream ignores Ctrl-C and may take minutes, so it runs on another thread. While it lasts,
    this yields empty chunks, at which the caller can stop.
    """
    import hf_xet  # huggingface_hub installs it only where it has wheels.

    session = hf_xet.XetSession(hf_xet.XetConfig().with_config(_XET_CONFIG))
    with ThreadPoolExecutor(1, "corral-xet") as reader:
        try:
            group = session.new_download_stream_group(
                token_refresh_url=xet.refresh_route, token_refresh_headers=build_hf_headers()
            )
            stream = group.download_stream(hf_xet.XetFileInfo(xet.file_hash, size_bytes), start=start)
            while True:
                read = reader.submit(next, stream, None)
                while not wait([read], _SECONDS_BETWEEN_REPORTS).done:
                    yield b""
                if (chunk := read.result()) is None:
                    return
                yield chunk
        except (OSError, RuntimeError, ValueError) as error:
            raise _XetError(error) from error
        finally:
            session.sigint_abort()  # Nothing less ends a read that waits for the network.


def _http_chunks(url: str, start: int, end: int) -> _Chunks:
    """Yield a file's bytes from `start` to at least `end`, from one response."""
    headers = {**build_hf_headers(), "Accept-Encoding": "identity", "Range": f"bytes={start}-{end - 1}"}
    with http_stream_backoff(
        "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT, retry_on_exceptions=()
    ) as response:
        hf_raise_for_status(response)
        # A server that ignores the range sends the whole file.
        unwanted_bytes = 0 if response.status_code == httpx.codes.PARTIAL_CONTENT else start
        for chunk in response.iter_bytes():
            yield chunk[unwanted_bytes:]
            unwanted_bytes = max(0, unwanted_bytes - len(chunk))
