"""Labels, which follow the colon in a model's name and pick one model of a repository or a folder.

Usually the label is the quant, as in `owner/repo:Q8_0`. A *tag* is whatever the user wrote there: a label, or
any other part of a file's name that llama.cpp would find the model by.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePath
from typing import TypeVar

from corral.catalog.filenames import is_quant, model_stem, quant_bits, quant_of
from corral.core.errors import ModelNotFoundError

P = TypeVar("P", bound=PurePath)

# The order in which a default quant is chosen: the usual balance of size and quality, then its neighbors.
_PREFERRED_QUANTS = (
    "Q4_K_M", "Q4_K_S", "Q4_K", "Q4_K_XL", "IQ4_XS", "IQ4_NL", "Q4_0", "MXFP4",
    "Q5_K_M", "Q5_K_S", "Q6_K", "Q8_0", "F16", "FP16", "BF16", "F32",
)  # fmt: skip
_PREFERRED_BITS = 4


def label_models(models: Iterable[P]) -> dict[str, P]:
    """Map a unique label to each model: its quant if that is unique, or else its stem, or else its path."""
    options = {path: (quant_of(path), model_stem(path), path.as_posix()) for path in models}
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
    by_tag = {tag: label for label in labels for tag in (label, *short_tags(label, labels))}
    if label := only_label(labels) or next(filter(None, map(by_tag.get, _PREFERRED_QUANTS)), None):
        return label
    if all(map(is_quant, labels)):
        return min(sorted(labels), key=lambda quant: abs(quant_bits(quant) - _PREFERRED_BITS), default=None)
    return None


def short_tags(label: str, labels: Collection[str]) -> list[str]:
    """Return the plain quant of a label such as `UD-Q4_K_M` or `MXFP4_MOE`, if no other label has that quant."""
    plain = _plain_quant(label)
    is_free = sum(_plain_quant(other) == plain for other in labels) == 1
    return [plain] if plain != label and is_free else []


def matching_labels(models: Mapping[str, PurePath], tag: str) -> list[str]:
    """Return the labels of the models that a tag means, in any case. The strictest reading that fits counts."""
    tag = tag.upper()
    # The tag must be a whole word of the path, so that F16 does not find a BF16 file.
    word = re.compile(rf"(^|[-./]){re.escape(tag)}[-./]", re.IGNORECASE)
    readings = (
        [label for label in models if label.upper() == tag],
        [label for label, path in models.items() if is_named(path, tag)],
        [label for label, path in models.items() if quant_of(path) == tag],
        [label for label, path in models.items() if _plain_quant(quant_of(path)) == tag],
        [label for label, path in models.items() if word.search(path.as_posix())],
    )
    return next(filter(None, readings), [])


def is_named(path: PurePath, tag: str) -> bool:
    """Return whether a tag spells out a file's path, name or stem."""
    return tag.upper() in (path.as_posix().upper(), path.name.upper(), model_stem(path).upper())


def choose_model(source: str, models: Mapping[str, PurePath], tag: str | None, default: str | None) -> str:
    """Return the label of the one model that `tag` means, or else `default`. The error lists the choices."""
    matches = matching_labels(models, tag) if tag else []
    if len(matches) > 1:
        raise _choice_error(source, f"has several models with {tag}", matches)
    return choose_label(source, models, only_label(matches) or tag, default)


def choose_label(source: str, labels: Iterable[str], asked: str | None, default: str | None) -> str:
    """Return the label that equals `asked`, or else `default`, in any case. The error lists the choices."""
    known = {label.casefold(): label for label in labels}
    wanted = asked or default
    if wanted and wanted.casefold() in known:
        return known[wanted.casefold()]
    raise _choice_error(source, f"has no {asked}" if asked else "holds several models", known.values())


def _choice_error(source: str, problem: str, labels: Iterable[str]) -> ModelNotFoundError:
    choices = ", ".join(f":{label}" for label in sorted(labels))
    return ModelNotFoundError(f"{source} {problem}; end its name with one of {choices}.")


def _plain_quant(label: str) -> str:
    return label.removeprefix("UD-").removesuffix("_MOE") if is_quant(label) else label
