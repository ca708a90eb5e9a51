"""Reads what the names of weight files say: split parts, quantizations and vision projectors.

The rules are the same for a local folder and for a repository's file list. A *label* is what follows the
colon in a model's name and picks one model among several. Usually it is the quant, as in `owner/repo:Q8_0`.
"""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath
from typing import TypeVar

from corral.config.backends import CONFIG
from corral.core.errors import ModelNotFoundError

P = TypeVar("P", bound=PurePath)

# The order in which a default quant is chosen: the usual balance of size and quality, then its neighbors.
_PREFERRED_QUANTS = (
    "Q4_K_M", "Q4_K_S", "Q4_K", "UD-Q4_K_XL", "IQ4_XS", "IQ4_NL", "Q4_0", "MXFP4",
    "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "FP16", "BF16", "F32",
)  # fmt: skip
# The rank of each quant of a projector. The highest is preferred.
_PROJECTOR_QUANTS = {"F16": 4, "FP16": 4, "BF16": 3, "Q8_0": 2, "F32": 1}
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z]{1,3}|_\d)*|BF16|FP?16|FP?32|MXFP4|NVFP4)(?![A-Z0-9])"
)
_SPLIT = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>(?!00000)\d{5})")


def children(folder: Path) -> list[Path]:
    """Return a folder's entries in sorted order, without hidden ones. An unreadable folder has none."""
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]  # noqa: PTH208
    except OSError:  # Neither a file nor an unreadable folder may hide the models beside it.
        return []


def model_stem(path: PurePath) -> str:
    """Return a file's name without its suffix and without a split part's `-00001-of-00002`."""
    split = _SPLIT.fullmatch(path.stem)
    return split["stem"] if split else path.stem


def split_parts(path: P) -> list[P]:
    """Return every part of the GGUF model that `path` belongs to, in order."""
    split = _SPLIT.fullmatch(path.stem)
    if not split:
        return [path]
    stem, count = split["stem"], int(split["count"])
    return [path.with_stem(f"{stem}-{part:05}-of-{count:05}") for part in range(1, count + 1)]


def model_parts(path: Path) -> list[Path]:
    """Return all files of a model's weights: a GGUF's parts, or a checkpoint's config.json and safetensors."""
    if path.name != CONFIG:
        return split_parts(path)
    return [path, *safetensors_among(children(path.parent))]


def safetensors_among(paths: Iterable[P]) -> list[P]:
    """Return the safetensors files. If some have transformers' own names, the rest are copies and are left out."""
    files = sorted(path for path in paths if path.suffix == ".safetensors")
    return [path for path in files if re.fullmatch(r"model(-\d+-of-\d+)?", path.stem)] or files


def gguf_models(paths: Iterable[P]) -> list[P]:
    """Return the first part of each GGUF model among `paths`, leaving out vision projectors."""
    files = (path for path in paths if path.suffix.lower() == ".gguf" and "mmproj" not in path.name.lower())
    return sorted({split_parts(path)[0] for path in files})


def pair_projectors(paths: Collection[P]) -> dict[P, P]:
    """Map each model to its vision projector: one that is named after it, or that lies beside no other model."""
    projectors = [path for path in paths if path.suffix.lower() == ".gguf" and "mmproj" in path.name.lower()]
    if not projectors:
        return {}
    # Where one model has several projectors, the best is sorted last and so stays in the dict.
    projectors.sort(key=lambda path: (_PROJECTOR_QUANTS.get(_quant(path), 0), path))
    by_family = {_family(path): path for path in projectors}
    models = {model: _family(model) for model in gguf_models(paths)}
    if len(set(models.values())) == 1:
        (only,) = set(models.values())
        related = [family for family in by_family if only.startswith(family) or family.startswith(only)]
        by_family = {only: by_family[max(related, key=len)]} | by_family if related else by_family
    return {model: by_family[family] for model, family in models.items() if family in by_family}


def label_models(models: Iterable[P]) -> dict[str, P]:
    """Map a unique label to each model: its quant if that is unique, or else its stem, or else its path."""
    options = {path: (_quant(path), model_stem(path), path.as_posix()) for path in models}
    uses = Counter(label for labels in options.values() for label in {text.casefold() for text in labels})
    return {
        next((label for label in labels if label and uses[label.casefold()] == 1), path.as_posix()): path
        for path, labels in options.items()
    }


def only_label(labels: Collection[str]) -> str | None:
    """Return the label if there is exactly one."""
    return next(iter(labels)) if len(labels) == 1 else None


def default_label(labels: Collection[str]) -> str | None:
    """Return the label that a repository's name means by itself: the only one, or the most preferred quant."""
    return only_label(labels) or next((quant for quant in _PREFERRED_QUANTS if quant in labels), None)


def choose_label(source: str, labels: Iterable[str], asked: str | None, default: str | None) -> str:
    """Return the label that matches `asked`, or else `default`, in any case. The error lists the choices."""
    known = {label.casefold(): label for label in labels}
    wanted = asked or default
    if wanted and wanted.casefold() in known:
        return known[wanted.casefold()]
    problem = f"has no {asked}" if asked else "holds several models"
    choices = ", ".join(f":{label}" for label in sorted(known.values()))
    raise ModelNotFoundError(f"{source} {problem}; end its name with one of {choices}.")


def is_quant(name: str) -> bool:
    """Return whether `name` is the name of a quantization, such as `Q4_K_M`."""
    return bool(_QUANT.fullmatch(name.upper()))


def _family(path: PurePath) -> str:
    """Return the part of a file's name that all quants of a model share with its projector."""
    return re.sub(r"MMPROJ|GGML|MODEL|[\W_]", "", _QUANT.sub("", model_stem(path).upper()))


def _quant(path: PurePath) -> str:
    """Return the quant that a file's name or its folder's name gives, or "" if neither does."""
    found: list[str] = _QUANT.findall(f"{path.parent.name}/{model_stem(path)}".upper())
    return found[-1] if found else ""
