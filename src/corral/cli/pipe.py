"""The `corral pipe` command, which serves `corral.compat.pipe` on standard input and output."""

import sys
from typing import Annotated, Any

import typer

from corral.cli.flags import MODEL_HELP, flags_for
from corral.cli.terminal import complain, tell
from corral.client.engine import Engine
from corral.compat.pipe import Pipe
from corral.config.model import Settings
from corral.config.options import Options
from corral.config.server import Sources
from corral.core.errors import CorralError

# These are the defaults of the program that first spoke this protocol.
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.0, "repeat_penalty": 1.3}
_MAX_TOKENS = 128
_MAX_TOKENS_HELP = (
    f"Generate at most this many tokens; -1 goes on until the context is full. Default: {_MAX_TOKENS}."
)
_THREADS_HELP = Settings.model_fields["threads"].description


@flags_for("settings", Settings, *(name for name in Settings.model_fields if name != "threads"))
@flags_for("options", Options, *_SAMPLING, "repeat_last_n", "seed", "truncate", own_defaults=_SAMPLING)
@flags_for("sources", Sources)
def pipe(
    model: Annotated[str, typer.Option("--model", "-m", metavar="MODEL", help=MODEL_HELP)],
    threads: Annotated[
        int | None, typer.Option("--threads", "-t", envvar="CORRAL_THREADS", help=_THREADS_HELP)
    ] = None,
    max_tokens: Annotated[int | None, typer.Option("--max-tokens", "-n", help=_MAX_TOKENS_HELP)] = None,
    *,
    sources: dict[str, Any],
    options: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Complete prompts over standard input and output.

    It speaks the .app$ / .gen$ / .done$ line protocol. The exit status is 1 if the model never loaded.
    """
    sampling = Options.from_keywords(options | {"max_tokens": max_tokens})
    # A `max_tokens` of -1 counts as unset, so a limit in the fallback would override it.
    fallback = Options.from_keywords(_SAMPLING | {"max_tokens": _MAX_TOKENS if max_tokens is None else None})
    with Engine(threads=threads, **sources, **settings) as engine:
        try:
            engine.load(model)
        except CorralError as error:
            complain(str(error))  # Exiting would leave the client waiting for ever.
        Pipe(engine, model, sampling, sys.stdout.buffer, tell, fallback).serve(sys.stdin.buffer)
        raise typer.Exit(0 if engine.loaded else 1)
