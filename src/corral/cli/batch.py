"""The `corral batch` command, which runs `corral.run_table` or `corral.run_batch`."""

import csv
import json
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

from corral.cli.flags import flags_for
from corral.cli.terminal import interrupt_on, tell
from corral.client.engine import Engine
from corral.config.chat import ChatOptions
from corral.config.model import Settings
from corral.config.options import Options
from corral.config.server import Sources
from corral.core.errors import InvalidRequestError
from corral.core.files import lines_of

_TABLE_ENDINGS = (".csv", ".tsv", ".parquet", ".xlsx")


@flags_for("settings", Settings)
@flags_for("options", Options, "max_tokens", "temperature", "seed")
@flags_for("chat_options", ChatOptions, "reasoning_effort")
@flags_for("sources", Sources)
def batch(
    input_file: Annotated[
        Path,
        typer.Argument(
            metavar="INPUT",
            help="A table (.csv, .tsv, .jsonl or .parquet), or requests in OpenAI's batch format.",
        ),
    ],
    output_file: Annotated[
        Path, typer.Argument(metavar="OUTPUT", help="The file of results. A table's ending gives its format.")
    ],
    model: Annotated[
        str | None, typer.Option(help="The model. It replaces the one that each of OpenAI's requests names.")
    ] = None,
    *,
    prompt: Annotated[
        str | None,
        typer.Option(help="The prompt for each row of a table, with columns in braces: 'Review: {text}'."),
    ] = None,
    system: Annotated[
        str | None, typer.Option(help="The system message, such as what the labels mean.")
    ] = None,
    labels: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Give each row the likeliest of these labels, and its probability."),
    ] = None,
    json_schema: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Give each row a column for each field of this JSON schema."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Answer only this many rows, from the top.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start again, and replace the output.")
    ] = False,
    encoding: Annotated[
        str | None, typer.Option(help="A table's encoding, such as cp1252, if it is not UTF-8 or UTF-16.")
    ] = None,
    skip_rows: Annotated[int, typer.Option(min=0, help="The number of lines above a CSV's header.")] = 0,
    sources: dict[str, Any],
    chat_options: dict[str, Any],
    options: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Answer each row of a table, or a file of OpenAI's requests, offline.

    Run the same command again to resume, and to retry the rows that failed. The exit status is 1 if any row failed.
    """
    from corral.batch import run_batch, run_table

    for_table: dict[str, Any] = {
        "system": system,
        "labels": None if labels is None else [label.strip() for label in _split_at_commas(labels)],
        "json_schema": _read_schema(json_schema) if json_schema else None,
        "encoding": encoding,
        "skip_rows": skip_rows or None,
    }
    given = {name: value for name, value in for_table.items() if value is not None} | options | chat_options
    if prompt is None and (input_file.suffix.lower() in _TABLE_ENDINGS or any(for_table.values())):
        raise InvalidRequestError(
            "A table needs a --prompt that names its columns, such as 'Review: {text}'."
        )
    if prompt is None and given:
        tell(
            f"Each of OpenAI's requests has its own options, so --{min(given).replace('_', '-')} is not used."
        )
    interrupt_on(signal.SIGINT, signal.SIGTERM)
    try:
        with Engine(**sources, **settings) as engine:
            files = engine, input_file, output_file
            if prompt is None:
                result = run_batch(*files, model=model, limit=limit, overwrite=overwrite)
            elif model:
                result = run_table(
                    *files, model=model, prompt=prompt, limit=limit, overwrite=overwrite, **given
                )
            else:
                raise InvalidRequestError("A table needs a --model.")
    except KeyboardInterrupt:
        without = ", without --overwrite," if overwrite else ""
        tell(f"Stopped. The rows that were answered are kept: run the same command again{without} to resume.")
        raise
    earlier = f" ({result.resumed} by an earlier run)" if result.resumed else ""
    columns = f", columns {', '.join(result.columns)}" if result.columns else ""
    tell(f"Rows: {result.answered} answered{earlier} and {result.failed} failed; see {output_file}{columns}.")
    if result.cut:
        tell(f"Replies that --max-tokens cut short: {result.cut}.")
    raise typer.Exit(1 if result.failed else 0)


def _split_at_commas(text: str) -> list[str]:
    """Split a list as a line of CSV, so that an item with a comma can be put in double quotes."""
    return [item for line in csv.reader(text.splitlines(), skipinitialspace=True) for item in line]


def _read_schema(path: Path) -> dict[str, Any]:
    try:
        with lines_of(path.open("rb")) as file:
            schema = json.load(file)
    except ValueError as error:
        raise InvalidRequestError(f"{path} is not JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise InvalidRequestError(f"{path} must hold a JSON schema, which is an object.")
    return schema
