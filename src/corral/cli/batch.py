"""`corral batch`."""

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
        Path, typer.Argument(metavar="INPUT", help="One request a line, in OpenAI's batch format.")
    ],
    output_file: Annotated[Path, typer.Argument(metavar="OUTPUT", help="Gets one result a line.")],
    model: Annotated[str | None, typer.Option(help="Replaces the model that each row names.")] = None,
    *,
    sources: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Answer a file of requests.

    Run it again to resume, and to retry the rows that failed. The exit status is 1 if any did.
    """
    from corral.batch import run_batch

    with Engine(**sources, **settings) as engine:
        result = run_batch(engine, input_file, output_file, model=model)
    earlier = f" ({result.resumed} by an earlier run)" if result.resumed else ""
    tell(f"Rows: {result.answered} answered{earlier} and {result.failed} failed; see {output_file}.")
    raise typer.Exit(int(result.failed > 0))
