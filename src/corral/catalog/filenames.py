"""What the names of GGUF files say, in a folder or a repository alike: parts, quantizations and projectors."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath
from typing import TypeVar

from corral.config.backends import CONFIG
from corral.core.errors import ModelNotFoundError

P = TypeVar("P", bound=PurePath)

# The usual balance of size and quality first, then its nearest neighbours.
_PREFERRED_QUANTS = (
    "Q4_K_M", "Q4_K_S", "Q4_K", "UD-Q4_K_XL", "IQ4_XS", "IQ4_NL", "Q4_0", "MXFP4",
    "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "FP16", "BF16", "F32",
)  # fmt: skip
_PROJECTOR_QUANTS = {"F16": 4, "FP16": 4, "BF16": 3, "Q8_0": 2, "F32": 1}
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z]{1,3}|_\d)*|BF16|FP?16|FP?32|MXFP4|NVFP4)(?![A-Z0-9])"
)
_SPLIT = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>(?!00000)\d{5})")


def children(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]  # noqa: PTH208
    except OSError:  # A file, or a folder that is closed to us: neither may hide the models beside it.
        return []


def model_stem(path: PurePath) -> str:
    split = _SPLIT.fullmatch(path.stem)
    return split["stem"] if split else path.stem


def split_parts(path: P) -> list[P]:
    """Every file of the model that `path` is a part of, in order."""
    split = _SPLIT.fullmatch(path.stem)
    if not split:
        return [path]
    stem, count = split["stem"], int(split["count"])
    return [path.with_stem(f"{stem}-{part:05}-of-{count:05}") for part in range(1, count + 1)]


def model_parts(path: Path) -> list[Path]:
    """The same, or a checkpoint's config.json and its weights."""
    if path.name != CONFIG:
        return split_parts(path)
    return [path, *safetensors_among(children(path.parent))]


def safetensors_among(paths: Iterable[P]) -> list[P]:
    """Those under transformers' own names if there are any, since others would be copies."""
    files = sorted(path for path in paths if path.suffix == ".safetensors")
    return [path for path in files if re.fullmatch(r"model(-\d+-of-\d+)?", path.stem)] or files


def gguf_models(paths: Iterable[P]) -> list[P]:
    """The first part of each model among `paths`. A vision projector is not a model."""
    files = (path for path in paths if path.suffix.lower() == ".gguf" and "mmproj" not in path.name.lower())
    return sorted({split_parts(path)[0] for path in files})


def pair_projectors(paths: Collection[P]) -> dict[P, P]:
    """The projector of each model that has one: it is named after the model, or there is no other model."""
    projectors = [path for path in paths if path.suffix.lower() == ".gguf" and "mmproj" in path.name.lower()]
    if not projectors:
        return {}
    # Of several for one model, the last one here stays.
    projectors.sort(key=lambda path: (_PROJECTOR_QUANTS.get(_quant(path), 0), path))
    by_family = {_family(path): path for path in projectors}
    models = {model: _family(model) for model in gguf_models(paths)}
    if len(set(models.values())) == 1:
        (only,) = set(models.values())
        kin = [family for family in by_family if only.startswith(family) or family.startswith(only)]
        by_family = {only: by_family[max(kin, key=len)]} | by_family if kin else by_family
    return {model: by_family[family] for model, family in models.items() if family in by_family}


def label_models(models: Iterable[P]) -> dict[str, P]:
    """Gives each model what follows the colon in its name: its quantization, if that tells it apart."""
    options = {path: (_quant(path), model_stem(path), path.as_posix()) for path in models}
    uses = Counter(label for labels in options.values() for label in {text.casefold() for text in labels})
    return {
        next((label for label in labels if label and uses[label.casefold()] == 1), path.as_posix()): path
        for path, labels in options.items()
    }


def only_label(labels: Collection[str]) -> str | None:
    return next(iter(labels)) if len(labels) == 1 else None


def default_label(labels: Collection[str]) -> str | None:
    return only_label(labels) or next((quant for quant in _PREFERRED_QUANTS if quant in labels), None)


def choose_label(source: str, labels: Iterable[str], asked: str | None, default: str | None) -> str:
    """The label that was asked for, in its own spelling."""
    known = {label.casefold(): label for label in labels}
    wanted = asked or default
    if wanted and wanted.casefold() in known:
        return known[wanted.casefold()]
    fault = f"has no {asked}" if asked else "holds several models"
    choices = ", ".join(f":{label}" for label in sorted(known.values()))
    raise ModelNotFoundError(f"{source} {fault}; end its name with one of {choices}.")


def is_quant(name: str) -> bool:
    return bool(_QUANT.fullmatch(name.upper()))


def _family(path: PurePath) -> str:
    """What the names of a model's quantizations and of its projector have in common."""
    return re.sub(r"MMPROJ|GGML|MODEL|[\W_]", "", _QUANT.sub("", model_stem(path).upper()))


def _quant(path: PurePath) -> str:
    found: list[str] = _QUANT.findall(f"{path.parent.name}/{model_stem(path)}".upper())
    return found[-1] if found else ""
