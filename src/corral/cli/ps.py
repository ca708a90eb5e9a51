"""The `corral ps` and `corral stop` commands, which talk to a running server."""

import math
import time
from typing import Annotated

import typer

from corral.cli.completion import complete_model
from corral.cli.flags import AsJson
from corral.cli.remote import DEFAULT_PLACE, Host, Key, Port, Server
from corral.cli.terminal import escape_controls, print_columns, print_json, tell
from corral.core.errors import InvalidRequestError
from corral.core.model_info import ModelFacts, describe_layers
from corral.core.stats import ModelStatus
from corral.core.units import format_bytes


def ps(
    host: Host = DEFAULT_PLACE.host, port: Port = DEFAULT_PLACE.port, key: Key = None, as_json: AsJson = False
) -> None:
    """List the models that the server has loaded or is loading."""
    models = Server(host, port, key).statuses()
    if as_json:
        print_json(models)
    elif models:
        header = (
            "NAME",
            "STATE",
            "RAM IN USE",
            "RAM ALLOWED",
            "GPU",
            "CONTEXT",
            "THREADS",
            "RUNNING",
            "WAITING",
            "UNLOADS",
        )
        print_columns([header, *map(_row, models)])
    else:
        tell("No model is loaded.")


def stop(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            help="The models to unload, as `corral ps` names them.",
            metavar="MODEL",
            autocompletion=complete_model,
        ),
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Unload every model.")] = False,
    host: Host = DEFAULT_PLACE.host,
    port: Port = DEFAULT_PLACE.port,
    key: Key = None,
) -> None:
    """Unload models from the server.

    Each model first finishes its requests. The server keeps running.
    """
    if every == bool(models):
        raise InvalidRequestError("Name the models to unload, or give --all.")
    server, missing = Server(host, port, key), []
    loaded = [model.name for model in server.statuses()]
    for typed in models or loaded:
        name = typed if typed in loaded else _meaning(server, typed, loaded)
        if server.unload(name):
            print(escape_controls(f"Unloaded {name}."))
        elif not every:
            missing.append(name)
    if missing:
        raise InvalidRequestError(f"Not loaded: {', '.join(missing)}. `corral ps` lists the models that are.")


def _meaning(server: Server, typed: str, loaded: list[str]) -> str:
    """Return the name of the model that `typed` is another name of, or else a unique part of."""
    # Asking for a repository could make the server download it.
    if "/" not in typed and (found := server.find(typed)):
        return found.name
    matches = [name for name in loaded if typed.casefold() in name.casefold()]
    return matches[0] if len(matches) == 1 else typed


def _row(model: ModelStatus) -> tuple[str, ...]:
    return (
        ", ".join([model.name, *model.other_names]),
        f"loading {model.progress:.0%}" if model.state == "loading" else model.state,
        format_bytes(model.resident_bytes) if model.resident_bytes else "-",
        format_bytes(model.memory_bytes) if model.memory_bytes else "-",
        _gpu_use(model.facts) if model.facts and model.facts.gpu_memory else "-",
        str(model.facts.context if model.facts else "-"),
        str(model.threads or "-"),
        str(model.running),
        str(model.waiting),
        _time_until(model.expires_at) if model.expires_at else "-",
    )


def _gpu_use(facts: ModelFacts) -> str:
    return f"{format_bytes(facts.memory.gpu)}: {describe_layers(facts)}"


def _time_until(moment: float) -> str:
    seconds = max(math.ceil(moment - time.time()), 0)
    count, unit = (seconds, "s") if seconds < 120 else (round(seconds / 60), "min")
    return f"in {count} {unit}" if count < 120 else f"in {count / 60:.0f} h"
