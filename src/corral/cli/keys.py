"""The `corral keys` commands, which edit the file of named API keys."""

import time
from pathlib import Path
from typing import Annotated

import typer

from corral.cli.flags import AsJson
from corral.cli.terminal import print_columns, print_json, tell
from corral.config.server import AuthConfig
from corral.core.files import home_folder
from corral.core.keys import FILE_NAME, KeyFile

app = typer.Typer(
    rich_markup_mode=None, help="Add, list and revoke API keys. A running server sees each change at once."
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The name of the key.")]
File = Annotated[
    Path | None,
    typer.Option(envvar="CORRAL_KEYS_FILE", help=AuthConfig.model_fields["keys_file"].description),
]


@app.command()
def add(
    name: Name,
    admin: Annotated[
        bool, typer.Option("--admin", help="Let the key load, unload, pull and delete models.")
    ] = False,
    tenant: Annotated[
        str | None,
        typer.Option(help="Keys of one tenant share caches, stored responses and a queue. Default: NAME."),
    ] = None,
    keys_file: File = None,
) -> None:
    """Create an API key and print it. Once a key exists, the server requires one."""
    file = _key_file(keys_file)
    print(file.add(name, tenant=tenant, admin=admin))
    tell(f"Only its hash is kept, in {file.path}, so it cannot be shown again.")


@app.command("ls", hidden=True)
@app.command("list")
def list_keys(keys_file: File = None, as_json: AsJson = False) -> None:
    """List the named API keys, without their secrets."""
    keys = _key_file(keys_file).read()
    if as_json:
        print_json(
            [{name: getattr(key, name) for name in ("name", "tenant", "admin", "created")} for key in keys]
        )
        return
    rows = [
        (key.name, key.tenant, "yes" if key.admin else "no", time.strftime("%F", time.localtime(key.created)))
        for key in keys
    ]
    if rows:
        print_columns([("NAME", "TENANT", "ADMIN", "CREATED"), *rows])
    else:
        tell("There is no named key. `corral keys add NAME` makes one.")


@app.command()
def revoke(name: Name, keys_file: File = None) -> None:
    """Revoke an API key. The server refuses it from its next request on."""
    file = _key_file(keys_file)
    file.revoke(name)
    print(f"Revoked {name}.")
    if not file.read():
        tell(f"The server still needs a key. To do without, delete {file.path} and restart it.")


def _key_file(given: Path | None) -> KeyFile:
    return KeyFile(given.expanduser() if given else home_folder() / FILE_NAME)
