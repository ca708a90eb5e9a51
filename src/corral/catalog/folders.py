"""Makes candidates from paths: a GGUF file, a folder, or the weights that a model file names.

These are the user's own files, which Corral only ever reads.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from corral.catalog.filenames import MANIFEST, children, gguf_first_parts, is_quant, model_stem, split_parts
from corral.catalog.hub.source import RemoteSource
from corral.catalog.labels import choose_model, default_label, label_models, only_label
from corral.catalog.model import Candidate
from corral.catalog.modelfiles import localai_prompts
from corral.catalog.modelfiles.builder import ConfigBuilder, download_source, find_local
from corral.catalog.modelfiles.documents import ConfigEntry
from corral.catalog.side_files import (
    SideFiles,
    are_one_model,
    is_projector,
    looks_like_side_file,
    may_be_mtp_head,
    pair_side_files,
    side_file_error,
)
from corral.catalog.weights.header import is_draft_head, read_header, read_model_headers
from corral.config.backends import CONFIG, SAFETENSORS
from corral.config.load_spec import Reference
from corral.core.errors import ModelError, ModelNotFoundError
from corral.core.files import cache_key

# In a projector with one of these keys, `projection_dim` is the image encoder's width, not the model's.
_OLD_PROJECTOR_KEYS = ("clip.has_llava_projector", "clip.has_minicpmv_projector")

# The kinds of file that a conversion reads.
_CONVERSION_SUFFIXES = (".safetensors", ".json", ".jinja")


def locate(path: Path, quant: str | None) -> Candidate | RemoteSource:
    """Return the model that a file or folder stands for, or a `RemoteSource` if it has to be converted first."""
    if not path.is_dir():
        return checkpoint_candidate(path.parent) if path.name == CONFIG else file_candidate(path)
    if quant == SAFETENSORS and has_safetensors(path):
        return checkpoint_candidate(path, f"{path.name}:{SAFETENSORS}")
    models = label_models(file.relative_to(path) for file in gguf_files(path))
    if not models and has_safetensors(path):
        runs_unconverted = not quant and _needs_transformers(path)
        return checkpoint_candidate(path) if runs_unconverted else RemoteSource(str(path), quant)
    if not models and (side_files := gguf_first_parts(children(path))):
        raise side_file_error(str(path), side_files[0].relative_to(path))
    if not models:
        raise ModelNotFoundError(
            f"{path} holds no GGUF or safetensors files; use a GGUF version of the model."
        )
    label = choose_model(str(path), models, quant, _default_label(models))
    return Candidate(
        path.name if only_label(models) else f"{path.name}:{label}",
        path / models[label],
        configure=read_sidecars,
    )


def file_candidate(path: Path, root: Path | None = None) -> Candidate:
    """Return the candidate for a GGUF file. As in LocalAI, its path from the models folder `root` is an alias."""
    stem = model_stem(path)
    inner = path.parts[len(root.parts) : -1] if root else ()
    aliases = ("/".join((*inner, stem)), "/".join((*inner, path.name)))
    return Candidate(stem, split_parts(path)[0], aliases=aliases, configure=read_sidecars)


def checkpoint_candidate(folder: Path, name: str = "") -> Candidate:
    """Return the candidate for a checkpoint that the transformers backend runs unconverted."""
    return Candidate(name or folder.name, folder / CONFIG)


def unconverted_candidate(folder: Path, origin: RemoteSource) -> Candidate:
    """Return the candidate that lists a folder of safetensors.

    If the folder can be converted, its `problem` says to pull it. Otherwise it goes to the transformers
    backend.
    """
    if _needs_transformers(folder):
        return checkpoint_candidate(folder, origin.name)
    problem = f"{origin.source} has not been converted to GGUF yet; run `corral pull {origin.source}`."
    return Candidate(origin.name, folder, problem=problem, origin=origin)


def model_file_candidate(
    name: str,
    weights: ConfigEntry,
    models_dirs: Sequence[Path],
    read_keys: Callable[[ConfigBuilder], None],
    *,
    uri: str | None = None,
    label: str | None = None,
) -> Candidate:
    """Return the candidate for a model file whose entry `weights` names a local path or a download.

    `read_keys` passes the file's other keys to a `ConfigBuilder`. `uri` says where to download weights that
    are not here, and `label` picks their quant.
    """
    path = find_local(weights, models_dirs)
    try:
        place = locate(path, label) if path else download_source(weights, uri)
    except ModelNotFoundError as error:
        raise weights.error(f"must name one model: {str(error).rstrip('.')}") from None
    if label and isinstance(place, RemoteSource):
        place = replace(place, quant=label)

    def configure(config: ConfigBuilder) -> None:
        config.models_dirs = models_dirs
        config.weights_in_store = path is None
        if path:
            config.require_file(weights)
        read_keys(config)
        _pair_side_files(config)

    needs, path = (place, path) if isinstance(place, RemoteSource) else (None, place.path)
    source = weights.file
    return Candidate(name, path or source, source=source, line=weights.line, needs=needs, configure=configure)


def external_candidate(
    name: str, weights: ConfigEntry, models_dirs: Sequence[Path], read_keys: Callable[[ConfigBuilder], None]
) -> Candidate:
    """Return the candidate for a model on an external backend, which finds, fetches and reads the weights itself."""
    source, written = weights.file, weights.text().strip()
    path = find_local(weights, models_dirs) if written else None
    is_as_written = path in (None, source.parent / written)
    reference = Reference(written if is_as_written else str(path), source.parent)

    def configure(config: ConfigBuilder) -> None:
        config.models_dirs = models_dirs
        read_keys(config)

    return Candidate(
        name, path or source, source=source, line=weights.line, reference=reference, configure=configure
    )


def read_sidecars(config: ConfigBuilder) -> None:
    """Apply the files that lie beside a GGUF file: LocalAI's `<file>.tmpl`, a projector and an MTP head."""
    localai_prompts.read_prompts([], config)
    _pair_side_files(config)


def absolute(path: str | Path) -> Path:
    """Return an absolute path in which the folders are resolved but a final symlink is not.

    A link's own name is the model's name: in Hugging Face's cache, its target is named by a hash.
    """
    given = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises for an unknown user)
    try:
        return given.resolve() if given.name == ".." else given.parent.resolve() / given.name
    except (OSError, RuntimeError, ValueError):  # No file can have this path.
        return given


def gguf_files(folder: Path) -> list[Path]:
    """Return the GGUF models in a folder and in the folders directly inside it."""
    return [path for path in gguf_models(_two_levels(folder)) if not os.path.isdir(path)]  # noqa: PTH112


def gguf_models(paths: Iterable[Path]) -> list[Path]:
    """Return the first part of each GGUF model among local files. Only those named like side files are opened."""
    return [
        path
        for path in gguf_first_parts(paths)
        if not (looks_like_side_file(path) or may_be_mtp_head(path)) or _holds_model(path)
    ]


def default_model(models: Iterable[Path]) -> Path | None:
    """Return the one of a folder's GGUF models that the folder's name means, if there is one."""
    labels = label_models(models)
    return labels.get(_default_label(labels) or "")


def has_safetensors(folder: Path) -> bool:
    return any(path.suffix == ".safetensors" for path in children(folder))


def fingerprint(folder: Path) -> str:
    """Return a hash that changes whenever a file that a conversion reads from `folder` changes."""
    digest = hashlib.sha256()
    for path in _two_levels(folder):
        if path.suffix in _CONVERSION_SUFFIXES:
            with contextlib.suppress(OSError):  # If the conversion needs the file, it reports the error.
                file = path.stat()
                digest.update(os.fsencode(f"{path.relative_to(folder)} {file.st_size} {file.st_mtime_ns}\n"))
    return digest.hexdigest()


def _default_label(models: dict[str, Path]) -> str | None:
    """Return the label of a folder's default quant. A folder that holds different models has none."""
    return default_label(models) if are_one_model(models.values()) else None


def _holds_model(path: Path) -> bool:
    """Return whether a file that is named like a side file is a whole model all the same."""
    try:
        return not is_projector(path) and bool(read_model_headers(path))
    except ModelError:
        return False


def _pair_side_files(config: ConfigBuilder) -> None:
    """Give a language model the projector and the MTP head that lie beside its weights.

    Nobody asked for these files, so one that cannot be used is left out with a warning.
    """
    if config.kind not in ("chat", "completion"):
        return
    found = _side_files_of(config.weights)
    if found.projector and not config.has("mmproj"):
        _use_projector(found.projector, config)
    try:
        if found.mtp_head and is_draft_head(found.mtp_head):
            config.mtp_head = found.mtp_head
    except ModelError as error:
        config.warnings.append(f"{error} The model runs without that MTP head.")


def _use_projector(projector: Path, config: ConfigBuilder) -> None:
    try:
        header = read_header(projector)
    except ModelError as error:
        config.warnings.append(f"{error} Until then the model cannot see images.")
        return
    width = header.integer("clip.vision.projection_dim")
    if width and width != config.summary.width and not any(map(header.metadata.get, _OLD_PROJECTOR_KEYS)):
        config.warnings.append(f"{projector} is not used, since it is for a model of another size.")
    else:
        config.set("mmproj", ConfigEntry("mmproj", str(projector), projector, 1))
        config.paired = True


def _side_files_of(weights: Path) -> SideFiles[Path]:
    folder = weights.parent
    # A stored model and a snapshot in Hugging Face's cache hold nothing but the files of one repository.
    snapshot = next((place for place in weights.parents[:2] if place.parent.name == "snapshots"), None)
    in_repository = bool(snapshot) or os.path.exists(folder / MANIFEST)  # noqa: PTH110 (never raises)
    if snapshot:
        folders = (snapshot, *filter(os.path.isdir, children(snapshot)))
    else:
        # Each quant may have a folder of its own, with the side files above them.
        is_for_one_quant = is_quant(folder.name) or folder.name == model_stem(weights)
        folders = (folder, folder.parent) if is_for_one_quant else (folder,)
        folders += tuple(filter(os.path.isdir, [folders[-1] / "MTP"]))
    return _side_files_in(folders, in_repository, tuple(map(cache_key, folders))).get(weights, SideFiles())


@lru_cache(maxsize=4096)
def _side_files_in(
    folders: tuple[Path, ...], in_repository: bool, _keys: object
) -> dict[Path, SideFiles[Path]]:
    """Map each model in `folders` to its side files. `_keys` only invalidates the cache when a folder changes."""
    paths = [path for folder in folders for path in children(folder)]
    return pair_side_files(gguf_models(paths), paths, in_repository=in_repository)


def _needs_transformers(folder: Path) -> bool:
    # These imports load NumPy and gguf, which GGUF files do not need.
    from corral.catalog.convert import Checkpoint
    from corral.catalog.weights import checkpoints

    return checkpoints.needs_transformers(Checkpoint.at(folder))


def _two_levels(folder: Path) -> list[Path]:
    first = children(folder)
    return first + [path for child in first for path in children(child)]
