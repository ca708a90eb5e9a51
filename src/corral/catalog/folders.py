"""Finds models in the user's own folders, which Corral only ever reads."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from corral.catalog.filenames import (
    children,
    choose_label,
    gguf_models,
    is_quant,
    label_models,
    model_stem,
    only_label,
    pair_projectors,
    split_parts,
)
from corral.catalog.hub.source import RemoteSource
from corral.catalog.model import Candidate
from corral.catalog.modelfiles import builder, localai_prompts
from corral.catalog.modelfiles.builder import ConfigBuilder
from corral.catalog.modelfiles.documents import ConfigEntry
from corral.catalog.weights.header import read_header
from corral.config.backends import CONFIG, SAFETENSORS
from corral.config.load_spec import Reference
from corral.core.errors import ModelError, ModelNotFoundError
from corral.core.files import cache_key

# MERGED: Pairs a model with the projector that lies beside it.


# In these, `projection_dim` is the image encoder's own and says nothing about the model.
_OLD_KINDS = ("clip.has_llava_projector", "clip.has_minicpmv_projector")


def pair(config: ConfigBuilder) -> None:
    """Nobody asked for this projector, so one that would stop the model from loading is left out."""
    if config.has("mmproj") or config.kind not in ("chat", "completion"):
        return
    folder = config.weights.parent
    # A repository may give each quantization a folder, and keep the projector above them.
    folders = (folder, folder.parent) if is_quant(folder.name) else (folder,)
    projector = _pairs(folders, tuple(map(cache_key, folders))).get(config.weights)
    if projector is None:
        return
    try:
        header = read_header(projector)
    except ModelError as error:
        config.warnings.append(f"{error} Until then the model cannot see images.")
        return
    width = header.integer("clip.vision.projection_dim")
    if width and width != config.summary.width and not any(map(header.metadata.get, _OLD_KINDS)):
        config.warnings.append(f"{projector} is not used, since it is for a model of another size.")
    else:
        config.set("mmproj", ConfigEntry("mmproj", str(projector), projector, 1))
        config.paired = True


@lru_cache(maxsize=4096)
def _pairs(folders: tuple[Path, ...], _keys: object) -> dict[Path, Path]:
    return pair_projectors([path for folder in folders for path in children(folder)])


_CONVERSION_SUFFIXES = (".safetensors", ".json", ".jinja")


def absolute(path: str | Path) -> Path:
    """A link keeps its own name, since that is the model's name: Hugging Face's cache links to hashes."""
    given = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises for an unknown user)
    try:
        return given.resolve() if given.name == ".." else given.parent.resolve() / given.name
    except (OSError, RuntimeError, ValueError):  # No file can have this path.
        return given


def locate(path: Path, quant: str | None) -> Candidate | RemoteSource:
    """The model that a file or a folder stands for."""
    if not path.is_dir():
        return checkpoint_candidate(path.parent) if path.name == CONFIG else file_candidate(path)
    if quant == SAFETENSORS and has_safetensors(path):
        return checkpoint_candidate(path, f"{path.name}:{SAFETENSORS}")
    models = label_models(file.relative_to(path) for file in gguf_files(path))
    if not models and has_safetensors(path):
        runs_as_it_is = not quant and _needs_transformers(path)
        return checkpoint_candidate(path) if runs_as_it_is else RemoteSource(str(path), quant)
    if not models:
        raise ModelNotFoundError(
            f"{path} holds no GGUF or safetensors files; use a GGUF version of the model."
        )
    # Several files in a folder may well be different models, so none of them is a default.
    only = only_label(models)
    label = choose_label(str(path), models, quant, only)
    return Candidate(
        path.name if only else f"{path.name}:{label}", path / models[label], configure=read_beside
    )


def file_candidate(path: Path, root: Path | None = None) -> Candidate:
    """In a models folder it also goes by its path from there, as in LocalAI."""
    stem = model_stem(path)
    inner = path.parts[len(root.parts) : -1] if root else ()
    aliases = ("/".join((*inner, stem)), "/".join((*inner, path.name)))
    return Candidate(stem, split_parts(path)[0], aliases=aliases, configure=read_beside)


def read_beside(config: ConfigBuilder) -> None:
    """What a GGUF file gets from the files beside it."""
    localai_prompts.read([], config)
    pair(config)


def checkpoint_candidate(folder: Path, name: str = "") -> Candidate:
    return Candidate(name or folder.name, folder / CONFIG)


def _needs_transformers(folder: Path) -> bool:
    from corral.catalog.convert import Checkpoint
    from corral.catalog.weights import checkpoints  # With NumPy and gguf, which a GGUF file does not need.

    return checkpoints.needs_transformers(Checkpoint.at(folder))


def unconverted_candidate(folder: Path, origin: RemoteSource) -> Candidate:
    if _needs_transformers(folder):
        return checkpoint_candidate(folder, origin.name)
    problem = f"{origin.source} has not been converted to GGUF yet; run `corral pull {origin.source}`."
    return Candidate(origin.name, folder, problem=problem, origin=origin)


def gguf_files(folder: Path) -> list[Path]:
    """The GGUF models in a folder and in the folders directly inside it."""
    return [path for path in gguf_models(_two_levels(folder)) if not os.path.isdir(path)]  # noqa: PTH112


def has_safetensors(folder: Path) -> bool:
    return any(path.suffix == ".safetensors" for path in children(folder))


def fingerprint(folder: Path) -> str:
    """Changes whenever a file that a conversion reads does."""
    digest = hashlib.sha256()
    for path in _two_levels(folder):
        if path.suffix in _CONVERSION_SUFFIXES:
            with contextlib.suppress(OSError):  # If the conversion needs the file, it reports the fault.
                file = path.stat()
                digest.update(os.fsencode(f"{path.relative_to(folder)} {file.st_size} {file.st_mtime_ns}\n"))
    return digest.hexdigest()


def _two_levels(folder: Path) -> list[Path]:
    first = children(folder)
    return first + [path for child in first for path in children(child)]


# MERGED: Makes a candidate of a model file that names its weights.


def candidate(
    name: str,
    weights: ConfigEntry,
    models_dirs: Sequence[Path],
    read: Callable[[ConfigBuilder], None],
    uri: str | None = None,
    label: str | None = None,
) -> Candidate:
    """`read` gives the file's other keys to a `ConfigBuilder`. Missing weights come from `uri`; `label` is their quant."""
    path = builder.local(weights, models_dirs)
    try:
        place = locate(path, label) if path else builder.download(weights, uri)
    except ModelNotFoundError as error:
        raise weights.fault(f"must name one model: {str(error).rstrip('.')}") from None
    if label and isinstance(place, RemoteSource):
        place = replace(place, quant=label)

    def configure(config: ConfigBuilder) -> None:
        config.folders = models_dirs
        config.downloaded = path is None
        if path:
            config.find(weights)
        read(config)
        pair(config)

    wanted, path = (place, path) if isinstance(place, RemoteSource) else (None, place.path)
    source = weights.file
    return Candidate(
        name, path or source, source=source, line=weights.line, wanted=wanted, configure=configure
    )


def external(
    name: str, weights: ConfigEntry, models_dirs: Sequence[Path], read: Callable[[ConfigBuilder], None]
) -> Candidate:
    """Its backend finds, fetches and reads the weights."""
    source, written = weights.file, weights.text().strip()
    path = builder.local(weights, models_dirs) if written else None
    is_as_written = path in (None, source.parent / written)
    reference = Reference(written if is_as_written else str(path), source.parent)

    def configure(config: ConfigBuilder) -> None:
        config.folders = models_dirs
        read(config)

    return Candidate(
        name, path or source, source=source, line=weights.line, reference=reference, configure=configure
    )
