"""`corral cache`."""

import typer

from corral.cli.terminal import harmless, print_columns, size
from corral.core.errors import InvalidRequestError
from corral.core.files import cache_folder
from corral.engine.tiers import folder

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def cache(context: typer.Context) -> None:
    """Show the prompt cache on disk, or clear it."""
    if context.invoked_subcommand:
        return
    place = cache_folder()
    sizes = {model: [entry.size for entry in folder.entries(model)] for model in folder.model_folders(place)}
    rows = [
        (folder.model_of(model), str(len(found)), size(sum(found))) for model, found in sizes.items() if found
    ]
    if rows:
        print_columns([("MODEL", "ENTRIES", "SIZE"), *rows])
    print(harmless(f"{size(sum(map(sum, sizes.values())))} in {place}"))


@app.command()
def clear() -> None:
    """Delete every entry. That is safe while a server runs."""
    try:
        freed = folder.clear(cache_folder())
    except OSError as error:
        raise InvalidRequestError(f"{error.filename} cannot be deleted: {error.strerror}.") from None
    print(f"Cleared the cache, which freed {size(freed)}.")
