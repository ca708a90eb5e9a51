"""Tells models from the other GGUF files beside them, and pairs each model with its projector and its MTP head.

A *side file* is a projector, a draft head or an importance matrix. Everything here goes by names alone, so it
serves a repository's file list as well as a local folder. The rules follow llama.cpp's common/download.cpp.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import PurePath
from typing import Generic, TypeVar

from corral.catalog.filenames import QUANT, gguf_first_parts, model_stem, quant_bits, quant_of
from corral.core.errors import ModelNotFoundError

P = TypeVar("P", bound=PurePath)

# The case matters: `X-MTP-Q4_0.gguf` is by convention a whole model that has its MTP layers built in.
_DRAFT_HEAD = re.compile("(mtp|dflash|eagle3|dspark)-")
_MTP_PREFIX = "mtp-"
_UNQUANTIZED_BITS = 16


@dataclass(frozen=True)
class SideFiles(Generic[P]):
    """The side files that belong to one model."""

    projector: P | None = None
    mtp_head: P | None = None


def is_projector(path: PurePath) -> bool:
    return "mmproj" in path.name.lower()


def looks_like_side_file(path: PurePath) -> bool:
    """Return whether a file's name marks it as a side file."""
    name = path.name
    # `X-IQ4_XS-imatrix.gguf` is a model that was quantized with an importance matrix, and not the matrix.
    is_quantized = 0 < quant_bits(quant_of(path)) < _UNQUANTIZED_BITS
    is_imatrix = name.lower().startswith("imatrix") or ("imatrix" in name.lower() and not is_quantized)
    return is_imatrix or is_projector(path) or _is_draft_head(path)


def may_be_mtp_head(path: PurePath) -> bool:
    """Return whether a file is named as an MTP head may be. Outside a folder MTP, `X-MTP.gguf` may also be a model."""
    return path.name.startswith(_MTP_PREFIX) or path.stem.endswith("-MTP")


def _is_draft_head(path: PurePath) -> bool:
    return bool(_DRAFT_HEAD.search(path.name)) or (path.parent.name == "MTP" and may_be_mtp_head(path))


def repository_models(paths: Iterable[P]) -> list[P]:
    """Return the first part of each GGUF model in a repository's file list.

    If all files are marked as side files, a mark in the middle of a name is taken to be part of a model's name.
    """
    files = gguf_first_parts(paths)
    return [path for path in files if not looks_like_side_file(path)] or [
        path for path in files if not is_surely_side_file(path)
    ]


def is_surely_side_file(path: PurePath) -> bool:
    """Return whether a file is named as llama.cpp's own tools name a side file."""
    return is_projector(path) or bool(_DRAFT_HEAD.match(path.name)) or path.name.lower().startswith("imatrix")


def side_file_error(source: str, file: PurePath) -> ModelNotFoundError:
    """Return the error for a repository or folder in which only a side file answers to the name."""
    kind = "a draft head" if _is_draft_head(file) else "an importance matrix"
    return ModelNotFoundError(
        f"{source}/{file.as_posix()} is {'a projector' if is_projector(file) else kind}, not a model; "
        "name the model that it belongs to."
    )


def are_one_model(models: Iterable[PurePath]) -> bool:
    """Return whether the files are quants of one model, as far as their names tell."""
    return len(set(map(_family, models))) == 1


def pair_side_files(
    models: Collection[P], paths: Iterable[P], *, in_repository: bool
) -> dict[P, SideFiles[P]]:
    """Map each of `models` to its side files among `paths`.

    A repository's side files are there for its models. A local folder may hold anything, so there a side file
    must be named after the model, or lie beside no other model and not be named after one.
    """
    others = sorted(set(gguf_first_parts(paths)).difference(models))
    projectors = _pair(models, list(filter(is_projector, others)), in_repository)
    heads = _pair(models, list(filter(may_be_mtp_head, others)), in_repository)
    return {model: SideFiles(projectors.get(model), heads.get(model)) for model in models}


def _pair(models: Collection[P], files: list[P], in_repository: bool) -> dict[P, P | None]:
    """Map each model to the best of `files`, which are side files of one kind."""
    families, folders = set(map(_family, models)), {model.parent for model in models}
    by_family = defaultdict(list)
    for file in files:
        by_family[_family(file)].append(file)

    def candidates(model: P) -> Iterable[P]:
        if in_repository:
            named = [file for file in files if _is_related(file, model) or _family(file) not in families]
        elif len(families) == 1:
            named = [file for file in files if _is_related(file, model)]
        else:
            named = by_family[_family(model)]
        # A file in another model's folder belongs to that model.
        return (file for file in named if file.parent in model.parents or file.parent not in folders)

    return {model: max(candidates(model), key=partial(_fit, model), default=None) for model in models}


def _fit(model: PurePath, file: PurePath) -> tuple[int, ...]:
    """Rank a side file for a model: by its name, by the nearness of its folder, and then by its quant."""
    quant, wanted = quant_of(file), quant_of(model)
    return (
        _is_related(file, model),
        len(file.parent.parts) if file.parent in model.parents else -1,
        -abs(len(_family(file)) - len(_family(model))),
        quant == wanted,
        -abs(quant_bits(quant) - quant_bits(wanted)),
        quant != "BF16",  # More devices have fast kernels for F16.
    )


def _is_related(file: PurePath, model: PurePath) -> bool:
    """Return whether one name holds the other. A side file with no name of its own is related to every model."""
    return _family(file) in _family(model) or _family(model) in _family(file)


@lru_cache(maxsize=16384)
def _family(path: PurePath) -> str:
    """Return the part of a file's name that all quants of a model share with its side files."""
    name = model_stem(path).removeprefix(_MTP_PREFIX).upper()
    # These words say how the file was made, and not which model it holds.
    name = re.sub(r"(?<![A-Z0-9])(I1|MTP$|IMAT|IMATRIX|[\d.]+BPW)(?![A-Z0-9])", "", QUANT.sub("", name))
    return re.sub(r"MMPROJ|GGML|MODEL|[\W_]", "", name)
