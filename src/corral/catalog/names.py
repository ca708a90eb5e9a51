"""Model names: their equivalent spellings, clashes between them, and lookup by name."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from corral.catalog.model import Candidate
from corral.core.errors import ModelNotFoundError

_DEFAULT_TAG = ":latest"
_HUB_PREFIX = re.compile(r"^(?:https://)?(?:hf|huggingface)\.co/", re.IGNORECASE)


class UnknownNameError(ModelNotFoundError):
    """A name means nothing at all, unlike that of a folder with no model in it."""


def untagged(name: str) -> str:
    """Return `name` without Ollama's default tag, `:latest`."""
    return name.removesuffix(_DEFAULT_TAG)


def on_hub(name: str) -> str:
    """Return a name in Ollama's form, `hf.co/owner/repo:latest`, as `owner/repo`."""
    return _HUB_PREFIX.sub("", untagged(name))


def identity(name: str) -> str:
    """Return a key that is equal for the names that Ollama's clients treat as one model."""
    return untagged(name.casefold())


def deduplicate(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Drop repeated candidates, and settle clashes of names in favor of the earlier candidate.

    The later one is renamed to its first free alias. If it has none, it is listed with a `problem`.
    """
    owners: dict[str, Candidate] = {}
    result = []
    for candidate in dict.fromkeys(candidates):
        names = (candidate.name, *candidate.aliases)
        if owner := owners.get(candidate.name):
            free = next((name for name in names if name not in owners), None)
            clash = f"{candidate.location} has the same name as {owner.location}; rename one of them."
            candidate = replace(candidate, name=free) if free else replace(candidate, problem=clash)
        for name in names:
            owners.setdefault(name, candidate)
        result.append(candidate)
    return result


def lookup(name: str, candidates: Sequence[Candidate]) -> Candidate | None:
    """Return the candidate called `name`, preferring a model's listed name to another model's alias.

    Ollama's spellings are tried next, since its clients add `:latest` to any name. Last comes the name of a
    model's folder, by which llama-server lists it.
    """
    for wanted in dict.fromkeys([name, untagged(name), on_hub(name)]):
        matches = [candidate for candidate in candidates if candidate.has_name(wanted)]
        if matches:
            return min(matches, key=lambda candidate: candidate.name != wanted)
    return next((candidate for candidate in candidates if candidate.folder_name == untagged(name)), None)


def not_found_error(name: str, opening: str, candidates: Iterable[Candidate]) -> ModelNotFoundError:
    """Return the error for an unknown name, which starts with `opening` and suggests the nearest known name."""
    name = name[:200]  # It may come from the network, at any length.
    names = [candidate.name for candidate in candidates]
    containing = [known for known in names if name and name.casefold() in known.casefold()]
    nearest = difflib.get_close_matches(name, names, n=1) or containing
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    return UnknownNameError(
        f"{opening} {name!r}{hint}; see `corral list`, or find one with `corral search WORDS` and `corral pull`."
    )
