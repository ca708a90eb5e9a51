"""Finds models in the user's own folders, which Corral only ever reads."""

import hashlib
import os
from pathlib import Path

from corral.catalog.candidate import Candidate
from corral.catalog.filenames import (
    choose_label,
    gguf_models,
    label_models,
    model_stem,
    split_parts,
)
from corral.core.errors import ModelNotFoundError

# What a conversion may read.
SOURCE_SUFFIXES = (".safetensors", ".json", ".jinja")


def file_candidate(path: Path) -> Candidate:
    return Candidate(model_stem(path), split_parts(path)[0])


def gguf_files(folder: Path) -> list[Path]:
    """The GGUF models in a folder and in the folders directly inside it."""
    return gguf_models(_two_levels(folder))


def folder_candidate(folder: Path, quant: str | None) -> Candidate:
    """The folder's only GGUF model, or the one that `quant` picks."""
    models = label_models(path.relative_to(folder) for path in gguf_files(folder))
    if not models:
        raise ModelNotFoundError(f"{folder} holds no GGUF or safetensors files; name a folder that does.")
    # Several files in a folder may well be different models, so none of them is a default.
    only = next(iter(models)) if len(models) == 1 else None
    label = choose_label(str(folder), models, quant, only)
    return Candidate(folder.name if only else f"{folder.name}:{label}", folder / models[label])


def needs_conversion(folder: Path) -> bool:
    return any(path.suffix == ".safetensors" for path in _children(folder)) and not gguf_files(folder)


def safetensors_folders(parent: Path) -> list[Path]:
    return [folder for folder in _children(parent) if needs_conversion(folder)]


def fingerprint(folder: Path) -> str:
    """Changes whenever a file that a conversion reads does."""
    digest = hashlib.sha256()
    for path in _two_levels(folder):
        if path.suffix in SOURCE_SUFFIXES and path.is_file():
            status = path.stat()
            digest.update(os.fsencode(f"{path.relative_to(folder)} {status.st_size} {status.st_mtime_ns}\n"))
    return digest.hexdigest()


def _two_levels(folder: Path) -> list[Path]:
    children = _children(folder)
    return children + [path for child in children for path in _children(child)]


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:  # A file, or a folder that is closed to us: neither may hide the models beside it.
        return []
