"""Turns what a user types for a model into a name that the catalog knows.

Only the command line guesses. A request over HTTP or from Python must name its model exactly.
"""

import re
from collections.abc import Collection
from typing import Annotated, Any

import typer

from corral.catalog import Catalog
from corral.catalog.hub.source import is_short_name
from corral.cli.terminal import FIT_WORDS, can_ask, confirm, tell
from corral.config.model import Settings
from corral.config.server import Sources
from corral.core.errors import DownloadError, ModelNotFoundError
from corral.core.units import format_bytes
from corral.runtime.survey import capacity

Yes = Annotated[
    bool,
    typer.Option("--yes", "-y", help="Download the best match for a name such as qwen3:8b without asking."),
]


def open_catalog(sources: dict[str, Any], **settings: Any) -> Catalog:
    """Return the catalog that a command's flags describe."""
    paths = Sources.from_keywords(sources).paths
    return Catalog(models_dirs=paths, settings=Settings.from_keywords(settings), capacity=capacity)


def expand(catalog: Catalog, typed: str, served: Collection[str] = ()) -> str:
    """Return the listed name of which `typed` is a unique part, or else `typed` itself.

    `served` are the names that a server has, beside the catalog's.
    """
    if not typed or typed in served or catalog.can_locate(typed):
        return typed
    matches = catalog.names_containing(typed) | {
        name for name in served if typed.casefold() in name.casefold()
    }
    if len(matches) > 1:
        raise ModelNotFoundError(
            f"{typed!r} is a part of several names: {', '.join(sorted(matches))}. Type more."
        )
    if matches:
        tell(f"Taking {typed} to mean {min(matches)}.")
    return min(matches, default=typed)


def obtain(catalog: Catalog, name: str, *, yes: bool) -> str:
    """Return `name`, after downloading the hub's best match for it if it is an unknown name in Ollama's style."""
    if not is_short_name(name) or catalog.can_locate(name):
        return name
    from corral.catalog.hub.search import best_match  # It imports huggingface_hub, which is slow.

    search = f"`corral search {re.sub(':latest$', '', name).replace(':', ' ')}`"
    unknown = str(catalog.not_found(name)).partition(";")[0]
    try:
        match = best_match(name, capacity())
    except DownloadError as error:
        raise DownloadError(
            f"{unknown}. {error} Then choose one with {search} and `corral pull owner/repo`, or see `corral list`."
        ) from error
    if not match:
        raise ModelNotFoundError(
            f"{unknown}, here or on Hugging Face. See `corral list`, or try `corral search` with fewer words."
        )
    result, quant = match
    full_name = f"{result.repository}:{quant.label}"
    described = f"{full_name} ({format_bytes(quant.size_bytes)}, {FIT_WORDS[quant.fit]})"
    if not (yes or can_ask()):
        raise ModelNotFoundError(
            f"{unknown}. The best match on Hugging Face is {described}. "
            f"Download it with `corral pull --yes {name}`, or choose another with {search}."
        )
    tell(f"The best match for {name} on Hugging Face is {described}.")
    if not (yes or confirm("Download it?", default=quant.fit != "too large")):
        raise ModelNotFoundError(f"Nothing was downloaded. {search} shows the other choices.")
    catalog.pull_as(name, full_name)
    return name
