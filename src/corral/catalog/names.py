"""Settles which model has which name."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from corral.catalog.model import Candidate
from corral.core.errors import ModelNotFoundError

_DEFAULT_TAG = ":latest"
_HUB = re.compile(r"^(?:https://)?(?:hf|huggingface)\.co/", re.IGNORECASE)


def untagged(name: str) -> str:
    return name.removesuffix(_DEFAULT_TAG)


def on_hub(name: str) -> str:
    """Ollama's `hf.co/owner/repo:latest` as `owner/repo`."""
    return _HUB.sub("", untagged(name))


def identity(name: str) -> str:
    """Equal for the names that Ollama's clients take to be one."""
    return untagged(name.casefold())


def distinct(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Where two models have one name, the first has it. The second goes by an alias, if one is its alone."""
    owners: dict[str, Candidate] = {}
    settled = []
    for candidate in dict.fromkeys(candidates):
        names = (candidate.name, *candidate.aliases)
        if owner := owners.get(candidate.name):
            free = next((name for name in names if name not in owners), None)
            clash = f"{candidate.place} has the same name as {owner.place}; rename one of them."
            candidate = replace(candidate, name=free) if free else replace(candidate, problem=clash)
        for name in names:
            owners.setdefault(name, candidate)
        settled.append(candidate)
    return settled


def named(name: str, candidates: Sequence[Candidate]) -> Candidate | None:
    """A listed name comes before another model's alias. Ollama's clients add `:latest` to any name."""
    for wanted in dict.fromkeys([name, untagged(name), on_hub(name)]):
        answering = [candidate for candidate in candidates if candidate.answers_to(wanted)]
        if answering:
            return min(answering, key=lambda candidate: candidate.name != wanted)
    return None


def unknown(name: str, opening: str, candidates: Iterable[Candidate]) -> ModelNotFoundError:
    name = name[:200]  # It may come from the network, at any length.
    names = [candidate.name for candidate in candidates]
    containing = [known for known in names if name and name.casefold() in known.casefold()]
    nearest = difflib.get_close_matches(name, names, n=1) or containing
    hint = f" (did you mean {nearest[0]!r}?)" if nearest else ""
    return ModelNotFoundError(
        f"{opening} {name!r}{hint}; see `corral list`, or fetch one with `corral pull owner/repo`."
    )
