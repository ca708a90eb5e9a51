"""The `corral ps` and `corral stop` commands, which talk to a running server."""

import json
import math
import time
from typing import Annotated, Any, TypeVar

import msgspec
import typer

from corral.cli.terminal import escape_controls, print_columns, tell
from corral.config.server import AuthConfig, ListenConfig
from corral.core.errors import CorralError, InvalidRequestError
from corral.core.model_info import ModelFacts, describe_layers
from corral.core.stats import ModelStatus
from corral.core.units import format_bytes

Host = Annotated[str, typer.Option(envvar="CORRAL_HOST", help="The server's address.")]
Port = Annotated[int, typer.Option(envvar="CORRAL_PORT", min=1, max=65535, help="The server's port.")]
Key = Annotated[
    str | None,
    typer.Option(
        "--api-key",
        envvar="CORRAL_API_KEY",
        metavar="KEY",
        help="Send this API key, if the server requires one.",
    ),
]
T = TypeVar("T")

_DEFAULTS = ListenConfig.model_construct()
_TIMEOUT_SECONDS = 10
# A server that listens on every address is reached on loopback.
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class _Listing(msgspec.Struct):
    models: list[ModelStatus]


class _Unloaded(msgspec.Struct):
    unloaded: bool


def ps(host: Host = _DEFAULTS.host, port: Port = _DEFAULTS.port, key: Key = None) -> None:
    """List the models that the server has loaded or is loading."""
    if models := _call_server(host, port, key, "models", _Listing).models:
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
        typer.Argument(help="The models to unload, as `corral ps` names them.", metavar="MODEL"),
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Unload every model.")] = False,
    host: Host = _DEFAULTS.host,
    port: Port = _DEFAULTS.port,
    key: Key = None,
) -> None:
    """Unload models from the server.

    Each model first finishes its requests. The server keeps running.
    """
    if every == bool(models):
        raise InvalidRequestError("Name the models to unload, or give --all.")
    missing = []
    for name in models or [model.name for model in _call_server(host, port, key, "models", _Listing).models]:
        if _call_server(host, port, key, "unload", _Unloaded, {"model": name}).unloaded:
            print(escape_controls(f"Unloaded {name}."))
        elif not every:
            missing.append(name)
    if missing:
        raise InvalidRequestError(f"Not loaded: {', '.join(missing)}. `corral ps` lists the models that are.")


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


def _call_server(
    host: str, port: int, key: str | None, route: str, kind: type[T], body: dict[str, Any] | None = None
) -> T:
    """GET a route under /corral/, or POST `body` to it, and decode the reply as `kind`."""
    from http.client import HTTPConnection, HTTPException

    where, remedy = f"{host} port {port}", "Start one with `corral serve`, or give --host and --port."
    headers = {"Content-Type": "application/json"}
    if key and key.strip():  # The variable may hold all of a server's keys.
        headers["Authorization"] = f"Bearer {AuthConfig.from_keywords({'api_key': key.split()}).api_key[0]}"
    try:
        # An unload waits for the model's requests to finish, so it has no timeout.
        connection = HTTPConnection(_LOOPBACK.get(host, host), port, None if body else _TIMEOUT_SECONDS)
        method, text = ("POST", json.dumps(body)) if body else ("GET", None)
        connection.request(method, f"/corral/{route}", text, headers)
        with connection.getresponse() as response:
            answer = msgspec.json.decode(response.read())
        match answer:
            case {"error": {"code": "invalid_api_key"}}:
                raise CorralError(
                    f"The server on {where} needs a valid key. Give --api-key or CORRAL_API_KEY."
                )
            case {"error": {"message": str(message)}} if response.status != 404:
                raise CorralError(message)
        return msgspec.convert(answer, kind)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CorralError(f"No server answers on {where} ({reason}). {remedy}") from None
    except (HTTPException, msgspec.MsgspecError):
        raise CorralError(f"There is no Corral server on {where}. {remedy}") from None
