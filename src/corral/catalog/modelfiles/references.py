"""Finds what a model file refers to: one of the user's files, or a download."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from corral.catalog.hub.source import RemoteSource, repository_source
from corral.catalog.modelfiles.documents import ConfigEntry
from corral.core.errors import ModelError

_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_URI = re.compile(r"[a-z]{2,}://|hf\.co/|github:")
_HUB = re.compile(
    r"(?:(?:huggingface|hf)://|hf\.co/)(?P<repository>[^/:]+/[^/:]+)(?:[/:](?P<file>[^@]+)(?:@main)?)?"
    r"|https://(?:huggingface|hf)\.co/(?P<page>[^/]+/[^/]+)/(?:resolve|blob)/main/(?P<link>[^?]+)(?:\?.*)?"
)


def local(entry: ConfigEntry, folders: Sequence[Path]) -> Path | None:
    """A path counts from the model file's own folder, then from each models folder."""
    written = entry.text().strip().removeprefix("file://")
    names = [os.path.expanduser(written), written.replace("\\", "/")]  # noqa: PTH111 (never raises)
    if _URI.match(written):
        # These are the names under which LocalAI and KoboldCpp save a download.
        names = [_last_part(written), hashlib.md5(written.encode(), usedforsecurity=False).hexdigest()]
    elif is_absolute(written):
        names.append(_last_part(written))
    paths = (folder / name for name in names if name for folder in (entry.file.parent, *folders))
    return next(filter(os.path.exists, paths), None)


def is_absolute(written: str) -> bool:
    """Here or on another system: the file may come from Windows, or from inside a container."""
    return bool(_ABSOLUTE.match(written))


def download(entry: ConfigEntry, uri: str | None = None) -> RemoteSource:
    """For a file that `local` does not find. `uri` is where the model file says that it comes from."""
    written = (uri or entry.text()).strip()
    if link := _HUB.fullmatch(written):
        file = link["file"] or link["link"]
        origin = repository_source(link["repository"] or link["page"])
        if origin:
            return RemoteSource(origin.source, file and PurePosixPath(unquote(file)).name)
    if _URI.match(written) and not written.startswith("file://"):
        raise entry.fault(
            "needs a download, but Corral fetches only from the main branch of a Hugging Face repository; "
            f"save the file as {entry.file.parent / _last_part(entry.text())}"
        )
    if origin := repository_source(written):
        return origin
    raise missing(entry)


def missing(entry: ConfigEntry) -> ModelError:
    return entry.fault(f"names {entry.text()!r:.200}, which does not exist; correct the path")


def _last_part(written: str) -> str:
    return re.split(r"[/\\]", written.partition("?")[0].removesuffix("@main"))[-1]
