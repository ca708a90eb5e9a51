"""The `corral search` command."""

import shutil
import sys
from textwrap import fill
from typing import TYPE_CHECKING, Annotated

import typer

from corral.cli.flags import AsJson
from corral.cli.terminal import FIT_WORDS, escape_controls, print_json, tell
from corral.core.errors import ModelNotFoundError
from corral.core.units import format_bytes

if TYPE_CHECKING:
    from corral.client.search import SearchResult

_GLUE = "\N{NO-BREAK SPACE}"


def search(
    words: Annotated[list[str], typer.Argument(metavar="WORDS", help="Parts of a name, such as qwen3 8b.")],
    limit: Annotated[int, typer.Option(min=1, max=50, help="Show at most this many repositories.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Find GGUF models on Hugging Face, and see which fit this machine."""
    from corral.client import search as hub  # It imports huggingface_hub, which is slow.

    results = hub.search(" ".join(words), limit)
    if as_json:
        print_json(results)
        return
    if not results:
        raise ModelNotFoundError(f"No GGUF repository has {' '.join(words)!r} in its name. Try fewer words.")
    for result in results:
        print(escape_controls(_describe(result)), end="\n\n")
    sys.stdout.flush()
    first = results[0]
    name = first.repository if first.best else f"{first.repository}:{first.quants[0].label}"
    tell(f"Start one with `corral run {name}`. That takes the quant with a *; add :QUANT for another.")


def _describe(result: "SearchResult") -> str:
    """Describe a repository in a few lines, with its quants grouped by where they would run."""
    facts = [
        f"{result.parameters / 1e9:.1f}B parameters" if result.parameters else "",
        f"context {result.trained_context:,}" if result.trained_context else "",
        *result.abilities,
        f"{result.downloads:,} downloads",
        "gated" if result.gated else "",
    ]
    lines = [result.repository, f"  {', '.join(filter(None, facts))}"]
    for fit, words in FIT_WORDS.items():
        quants = [
            f"{quant.label}{'*' if quant == result.best else ''} {format_bytes(quant.size_bytes)}".replace(
                " ", _GLUE
            )
            for quant in result.quants
            if quant.fit == fit
        ]
        if quants:
            width, text = shutil.get_terminal_size().columns, f"  {words}: {', '.join(quants)}"
            lines.append(
                fill(text, width, subsequent_indent="    ", break_on_hyphens=False).replace(_GLUE, " ")
            )
    return "\n".join(lines)
