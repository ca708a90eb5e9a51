"""Hugging Face's cache: a folder for each repository, with a snapshot for each commit."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from corral.catalog import folders
from corral.catalog.candidate import Candidate
from corral.catalog.filenames import children, default_label, label_models
from corral.catalog.hub.source import RemoteSource
from corral.catalog.keys.documents import read_text
from corral.core.errors import ModelError
from corral.core.stamps import stamp

PREFIX = "models--"


def models(folder: Path) -> Iterator[Candidate]:
    """They have the names that `corral pull` would give them."""
    repository = folder.name.removeprefix(PREFIX).replace("--", "/")
    snapshots = _snapshots(folder)
    # A snapshot holds only what was asked for at that commit, so an older one may have other quantizations.
    files = {
        path.relative_to(each): path for each in reversed(snapshots) for path in folders.gguf_files(each)
    }
    labels = label_models(files)
    for label, file in labels.items():
        names = [repository] * (label == default_label(labels)) + [f"{repository}:{label}"]
        model = folders.file_candidate(files[file])
        yield replace(model, name=names[0], aliases=tuple(names[1:]), ignores_case=True)
    if not files and (snapshot := next(filter(folders.has_safetensors, snapshots), None)):
        yield folders.unconverted_candidate(snapshot, RemoteSource(repository, snapshot=snapshot))


def _snapshots(folder: Path) -> list[Path]:
    """The main branch's comes first, then the newest."""
    try:
        main = read_text(folder / "refs" / "main").strip()
    except ModelError:
        main = None
    snapshots = children(folder / "snapshots")
    return sorted(snapshots, key=lambda path: (path.name == main, (stamp(path) or (0,))[-1]), reverse=True)
