"""Reads what the name of a weight file says: its quantization, and which part of a split model it is."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import TypeVar

from corral.config.backends import CONFIG

P = TypeVar("P", bound=PurePath)

MANIFEST = "corral.json"
"""The file that describes a stored model, beside its weights."""
QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z]{1,3}|_\d)*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)
"""Matches the name of a quantization in upper-case text."""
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


def gguf_first_parts(paths: Iterable[P]) -> list[P]:
    """Return the GGUF files among `paths`, sorted. The first part of a split file stands for all of its parts."""
    return sorted({split_parts(path)[0] for path in paths if path.suffix.lower() == ".gguf"})


def is_quant(name: str) -> bool:
    """Return whether `name` is the name of a quantization, such as `Q4_K_M`."""
    return bool(QUANT.fullmatch(name.upper()))


def quant_of(path: PurePath) -> str:
    """Return the quant that a file's name or its folder's name gives, in upper case, or "" if neither does."""
    found: list[str] = QUANT.findall(f"{path.parent.name}/{model_stem(path)}".upper())
    return found[-1] if found else ""


def quant_bits(quant: str) -> int:
    """Return the nominal bits for each weight, such as 4 for `Q4_K_M`, or 0 if the quant is unknown."""
    return int(digits[0]) if (digits := re.search(r"\d+", quant)) else 0
