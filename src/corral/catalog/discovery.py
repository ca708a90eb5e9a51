"""Walks the models folders and makes a candidate of every model in them.

It finds GGUF files, folders of safetensors, LocalAI's and KoboldCpp's model files, Ollama's store and Hugging
Face's cache.
"""

import os
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from corral.catalog import folders
from corral.catalog.filenames import children, model_stem
from corral.catalog.hub.source import RemoteSource
from corral.catalog.labels import default_label, label_models, matching_labels, short_tags
from corral.catalog.model import Candidate
from corral.catalog.modelfiles import kobold, localai, ollama
from corral.catalog.modelfiles.documents import read_text
from corral.core.errors import ModelError
from corral.core.files import stamp

_HF_CACHE_PREFIX = "models--"

_MAX_DEPTH = 8


@dataclass
class ScanResult:
    """The candidates that a scan found, grouped by what they came from."""

    model_files: list[Candidate] = field(default_factory=list)
    """The models that a YAML or .kcpps file describes."""
    gguf_files: list[Candidate] = field(default_factory=list)
    """The plain GGUF files. Within a models folder, shallower ones come first."""
    in_other_stores: list[Candidate] = field(default_factory=list)
    """The models in Ollama's store or in Hugging Face's cache."""
    unconverted: list[Candidate] = field(default_factory=list)
    """The folders of safetensors."""


def scan(places: Sequence[Path], external: Collection[str]) -> ScanResult:
    """Find the models in `places`, each a models folder or a model file. `external` names the external backends."""
    found = ScanResult()
    models_dirs = [place for place in places if not is_model_file(place)]
    for place in places:
        if place in models_dirs:
            _scan_folder(place, models_dirs, external, found)
        else:
            found.model_files += read_model_file(place, models_dirs, external)
    return found


def is_model_file(path: Path) -> bool:
    """Return whether `path` is named like a LocalAI YAML file or a KoboldCpp settings file."""
    return path.suffix.lower() in localai.SUFFIXES + kobold.SUFFIXES and not os.path.isdir(path)  # noqa: PTH112


def read_model_file(path: Path, models_dirs: Sequence[Path], external: Collection[str]) -> list[Candidate]:
    """Return a candidate for each model that one model file describes."""
    if path.suffix.lower() in kobold.SUFFIXES:
        return [kobold.candidate(path, models_dirs)]
    return list(localai.candidates([path], models_dirs, external))


def _scan_folder(
    root: Path, models_dirs: Sequence[Path], external: Collection[str], found: ScanResult
) -> None:
    files: list[tuple[int, Path]] = []
    folder_names: dict[Path, str] = {}
    for folder, depth, names in _walk(root, found.in_other_stores):
        if depth == 0:  # Deeper down, a YAML file is more likely part of a repository.
            found.model_files += localai.candidates(
                _with_suffix(folder, names, localai.SUFFIXES), models_dirs, external
            )
        found.model_files += (
            kobold.candidate(file, models_dirs) for file in _with_suffix(folder, names, kobold.SUFFIXES)
        )
        models = folders.gguf_models(_with_suffix(folder, names, (".gguf",)))
        files += ((max(depth, 1), path) for path in models)
        if depth == 1 and (default := folders.default_model(models)):
            folder_names[default] = folder.name
        if depth == 1 and _with_suffix(folder, names, (".safetensors",)) and not folders.gguf_files(folder):
            found.unconverted.append(folders.unconverted_candidate(folder, RemoteSource(str(folder))))
    found.gguf_files += (
        replace(folders.file_candidate(path, root), folder_name=folder_names.get(path))
        for _, path in sorted(files)
    )


def _with_suffix(folder: Path, names: list[str], suffixes: tuple[str, ...]) -> list[Path]:
    return [folder / name for name in names if name.lower().endswith(suffixes)]


def _walk(root: Path, in_other_stores: list[Candidate]) -> Iterator[tuple[Path, int, list[str]]]:
    """Yield each plain folder with its depth and file names, breadth first, and once however many links lead to it.

    Ollama's store and Hugging Face's cache are not entered. Their models are added to `in_other_stores`.
    """
    visited: set[tuple[int, int]] = set()
    queue = deque([(root, 0)])
    while queue:
        folder, depth = queue.popleft()
        try:
            status = folder.stat()
            if (identity := (status.st_dev, status.st_ino)) in visited:
                continue
            visited.add(identity)
            with os.scandir(folder) as listing:
                entries = sorted((entry.name, _is_folder(entry)) for entry in listing if entry.name[0] != ".")
        except OSError:  # An unreadable folder must not hide the models beside it.
            continue
        inner = [name for name, is_folder in entries if is_folder]
        if folder.name.startswith(_HF_CACHE_PREFIX) and "snapshots" in inner:
            in_other_stores += _hf_cache_models(folder)
            continue
        if set(inner) >= ollama.STORE_FOLDERS:
            in_other_stores += ollama.candidates(folder)
            inner = [name for name in inner if name not in ollama.STORE_FOLDERS]
        yield folder, depth, [name for name, is_folder in entries if not is_folder]
        queue += ((folder / name, depth + 1) for name in inner if depth < _MAX_DEPTH)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A symlink loop.
        return False


def _hf_cache_models(folder: Path) -> Iterator[Candidate]:
    """Yield the models of one repository in Hugging Face's cache, named as `corral pull` would name them.

    The cache has a folder for each repository, and in that a snapshot for each commit.
    """
    repository = folder.name.removeprefix(_HF_CACHE_PREFIX).replace("--", "/")
    snapshots = _snapshots(folder)
    # A snapshot holds only what was asked for at that commit, so an older one may have other quantizations.
    files = {
        path.relative_to(each): path for each in reversed(snapshots) for path in folders.gguf_files(each)
    }
    labels = label_models(files)
    for label, file in labels.items():
        tags = [label, *short_tags(label, labels)]
        if matching_labels(labels, stem := model_stem(file)) == [label]:
            tags.append(stem)
        names = [f"{repository}:{tag}" for tag in tags]
        if label == default_label(labels):
            names.insert(0, repository)
        model = folders.file_candidate(files[file])
        yield replace(model, name=names[0], aliases=tuple(names[1:]), ignores_case=True)
    if not files and (snapshot := next(filter(folders.has_safetensors, snapshots), None)):
        yield folders.unconverted_candidate(snapshot, RemoteSource(repository, snapshot=snapshot))


def _snapshots(folder: Path) -> list[Path]:
    """Return a cached repository's snapshots: the main branch's first, and then from newest to oldest."""
    try:
        main = read_text(folder / "refs" / "main").strip()
    except ModelError:
        main = None
    snapshots = children(folder / "snapshots")
    return sorted(snapshots, key=lambda path: (path.name == main, (stamp(path) or (0,))[-1]), reverse=True)
