"""The `corral batch` command, which runs `corral.run_batch`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from corral.cli.flags import flags_for
from corral.cli.terminal import tell
from corral.client.engine import Engine
from corral.config.model import Settings
from corral.config.server import Sources


@flags_for("settings", Settings)
@flags_for("sources", Sources)
def batch(
    input_file: Annotated[
        Path, typer.Argument(metavar="INPUT", help="The JSONL file of requests, in OpenAI's batch format.")
    ],
    output_file: Annotated[
        Path, typer.Argument(metavar="OUTPUT", help="The JSONL file that gets one result for each request.")
    ],
    model: Annotated[
        str | None, typer.Option(help="Use this model in place of the one that each row names.")
    ] = None,
    *,
    sources: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Answer a JSONL file of requests offline.

    Run the same command again to resume, and to retry the rows that failed. The exit status is 1 if any row failed.
    """
    from corral.batch import run_batch

    with Engine(**sources, **settings) as engine:
        result = run_batch(engine, input_file, output_file, model=model)
    earlier = f" ({result.resumed} by an earlier run)" if result.resumed else ""
    tell(f"Rows: {result.answered} answered{earlier} and {result.failed} failed; see {output_file}.")
    raise typer.Exit(1 if result.failed else 0)
