"""The `corral` command: registers the subcommands, and turns errors into one line and an exit status.

`corral --help` imports every module here, so each command imports its slow dependencies only when it runs.
"""

import io
import os
import sys
from typing import Annotated

import typer

from corral.cli import (
    batch,
    cache,
    cluster,
    completion,
    doctor,
    keys,
    launch,
    models,
    pipe,
    ps,
    run,
    search,
    serve,
)
from corral.cli.terminal import complain
from corral.core.errors import CorralError

app = typer.Typer(
    no_args_is_help=True,
    context_settings={"help_option_names": ["--help", "-h"]},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(cluster.cluster)
app.command()(run.run)
app.command()(launch.launch)
app.command()(batch.batch)
app.command()(pipe.pipe)
app.command()(search.search)
app.command()(models.pull)
app.command("list")(models.list_models)
app.command("ls", hidden=True)(models.list_models)
app.command()(models.show)
app.command()(models.create)
app.command()(models.cp)
app.command()(models.rm)
app.command()(ps.ps)
app.command()(ps.stop)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")
app.add_typer(keys.app, name="keys")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"corral {version('corral')}")
        raise typer.Exit


@app.callback()
def _corral(
    version: Annotated[
        bool,
        typer.Option("--version", "-v", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run local language models."""


def main() -> None:
    """Run the command line. The exit status is 1 for an error, 2 for wrong usage and 130 for Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if completion.is_bash_asking():
        completion.answer_bash(app)
        return
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="corral", standalone_mode=False))
    except CorralError as error:
        complain(str(error))
        sys.exit(1)
    except OSError as error:
        complain(f"{error.filename or 'The output'}: {error.strerror}." if error.strerror else str(error))
        os._exit(1)  # A normal exit would flush standard output again, and print a second error.
    except typer.TyperException as error:
        complain(f"{error.format_message().removesuffix('.')} (see --help)")
        sys.exit(2)
    except (typer.Abort, KeyboardInterrupt):
        sys.exit(130)
