"""The `corral cache` command, which shows and clears the KV cache that is offloaded to disk."""

import typer

from corral.cli.flags import AsJson
from corral.cli.terminal import escape_controls, print_columns, print_json
from corral.core.errors import InvalidRequestError
from corral.core.files import cache_folder
from corral.core.units import format_bytes

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def cache(context: typer.Context, as_json: AsJson = False) -> None:
    """Show or clear the KV cache that is saved on disk."""
    from corral.engine.kv_cache import disk  # It imports NumPy, which is slow.

    if context.invoked_subcommand:
        return
    folder = cache_folder()
    sizes = {model: [entry.size for entry in disk.cache_files(model)] for model in disk.model_folders(folder)}
    models = [(disk.model_path_of(model), len(found), sum(found)) for model, found in sizes.items() if found]
    if as_json:
        print_json([{"model": path, "entries": count, "size_bytes": size} for path, count, size in models])
        return
    if rows := [(path, str(count), format_bytes(size)) for path, count, size in models]:
        print_columns([("MODEL", "ENTRIES", "SIZE"), *rows])
    print(escape_controls(f"{format_bytes(sum(map(sum, sizes.values())))} in {folder}"))


@app.command()
def clear() -> None:
    """Delete the KV cache on disk. This is safe while a server runs."""
    from corral.engine.kv_cache import disk  # It imports NumPy, which is slow.

    try:
        freed = disk.clear(cache_folder())
    except OSError as error:
        raise InvalidRequestError(f"{error.filename} cannot be deleted: {error.strerror}.") from None
    print(f"Cleared the cache, which freed {format_bytes(freed)}.")
