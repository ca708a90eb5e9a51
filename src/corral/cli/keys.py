"""`corral keys`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from corral.cli.terminal import print_columns, tell
from corral.config.server import AuthConfig
from corral.core.files import home_folder
from corral.core.keys import FILE_NAME, KeyFile

app = typer.Typer(
    rich_markup_mode=None, help="Add, list and revoke API keys. A running server follows at once."
)

Name = Annotated[str, typer.Argument(metavar="NAME")]
File = Annotated[
    Path | None,
    typer.Option(envvar="CORRAL_KEYS_FILE", help=AuthConfig.model_fields["keys_file"].description),
]


@app.command()
def add(
    name: Name,
    admin: Annotated[
        bool, typer.Option("--admin", help="It may load, unload, pull and delete models.")
    ] = False,
    tenant: Annotated[
        str | None,
        typer.Option(help="Keys of one tenant share caches, stored responses and a queue. Default: NAME."),
    ] = None,
    keys_file: File = None,
) -> None:
    """Make a key and print it. From the first one on, the server needs a key."""
    file = _file(keys_file)
    print(file.add(name, tenant=tenant, admin=admin))
    tell(f"Only its hash is kept, in {file.path}, so it cannot be shown again.")


@app.command("list")
def list_keys(keys_file: File = None) -> None:
    """List the named keys."""
    rows = [
        (key.name, key.tenant, "yes" if key.admin else "no", time.strftime("%F", time.localtime(key.created)))
        for key in _file(keys_file).read()
    ]
    if rows:
        print_columns([("NAME", "TENANT", "ADMIN", "CREATED"), *rows])
    else:
        tell("There is no named key. `corral keys add NAME` makes one.")


@app.command()
def revoke(name: Name, keys_file: File = None) -> None:
    """Refuse a key from its next request on."""
    file = _file(keys_file)
    file.revoke(name)
    print(f"Revoked {name}.")
    if not file.read():
        tell(f"The server still needs a key. To do without, delete {file.path} and restart it.")


def _file(given: Path | None) -> KeyFile:
    return KeyFile(given.expanduser() if given else home_folder() / FILE_NAME)
