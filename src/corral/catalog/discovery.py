"""Walks the models folders, and gives what it finds to the format that reads it."""

import os
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from corral.catalog import folders
from corral.catalog.filenames import children, default_label, gguf_models, label_models
from corral.catalog.hub.source import RemoteSource
from corral.catalog.model import Candidate
from corral.catalog.modelfiles import kobold, localai, ollama
from corral.catalog.modelfiles.documents import read_text
from corral.core.errors import ModelError
from corral.core.files import stamp

# MERGED: Hugging Face's cache: a folder for each repository, with a snapshot for each commit.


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


_MAX_DEPTH = 8


@dataclass
class Found:
    described: list[Candidate] = field(default_factory=list)
    """By a model file."""
    files: list[Candidate] = field(default_factory=list)
    borrowed: list[Candidate] = field(default_factory=list)
    """From Ollama's store or Hugging Face's cache."""
    unconverted: list[Candidate] = field(default_factory=list)


def is_model_file(path: Path) -> bool:
    return path.suffix.lower() in localai.SUFFIXES + kobold.SUFFIXES and not os.path.isdir(path)  # noqa: PTH112


def read_model_file(path: Path, models_dirs: Sequence[Path], external: Collection[str]) -> list[Candidate]:
    if path.suffix.lower() in kobold.SUFFIXES:
        return [kobold.model(path, models_dirs)]
    return list(localai.models([path], models_dirs, external))


def scan(places: Sequence[Path], external: Collection[str]) -> Found:
    """Each place is a models folder or a model file. `external` has the names of the external backends."""
    found = Found()
    models_dirs = [place for place in places if not is_model_file(place)]
    for place in places:
        if place in models_dirs:
            _scan_folder(place, models_dirs, external, found)
        else:
            found.described += read_model_file(place, models_dirs, external)
    return found


def _scan_folder(root: Path, models_dirs: Sequence[Path], external: Collection[str], found: Found) -> None:
    files: list[tuple[int, Path]] = []
    for folder, depth, names in _walk(root, found.borrowed):
        if depth == 0:  # Deeper down, a YAML file is more likely part of a repository.
            found.described += localai.models(_ending(folder, names, localai.SUFFIXES), models_dirs, external)
        found.described += (
            kobold.model(file, models_dirs) for file in _ending(folder, names, kobold.SUFFIXES)
        )
        files += ((max(depth, 1), path) for path in gguf_models(_ending(folder, names, (".gguf",))))
        if depth == 1 and _ending(folder, names, (".safetensors",)) and not folders.gguf_files(folder):
            found.unconverted.append(folders.unconverted_candidate(folder, RemoteSource(str(folder))))
    found.files += (folders.file_candidate(path, root) for _, path in sorted(files))


def _ending(folder: Path, names: list[str], suffixes: tuple[str, ...]) -> list[Path]:
    return [folder / name for name in names if name.lower().endswith(suffixes)]


def _walk(root: Path, borrowed: list[Candidate]) -> Iterator[tuple[Path, int, list[str]]]:
    """Gives each plain folder's files once, however many links lead to it, and adds stores' models to `borrowed`."""
    visited: set[tuple[int, int]] = set()
    waiting = deque([(root, 0)])
    while waiting:
        folder, depth = waiting.popleft()
        try:
            status = folder.stat()
            if (identity := (status.st_dev, status.st_ino)) in visited:
                continue
            visited.add(identity)
            with os.scandir(folder) as listing:
                entries = sorted((entry.name, _is_folder(entry)) for entry in listing if entry.name[0] != ".")
        except OSError:  # A folder that is closed to us must not hide the models beside it.
            continue
        inner = [name for name, is_folder in entries if is_folder]
        if folder.name.startswith(PREFIX) and "snapshots" in inner:
            borrowed += models(folder)
            continue
        if set(inner) >= ollama.FOLDERS:
            borrowed += ollama.models(folder)
            inner = [name for name in inner if name not in ollama.FOLDERS]
        yield folder, depth, [name for name, is_folder in entries if not is_folder]
        waiting += ((folder / name, depth + 1) for name in inner if depth < _MAX_DEPTH)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that leads to itself.
        return False
