"""The `corral launch` command, which runs a coding agent against a server that it finds or starts."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import typer

from corral.cli.agents import AGENTS, Target
from corral.cli.connection import Connector
from corral.cli.flags import Model, flags_for
from corral.cli.naming import Yes, open_catalog
from corral.cli.remote import DEFAULT_PLACE, POLL_SECONDS, Host, Key, NoServerError, Port, Server
from corral.cli.terminal import complain, interrupt_on, tell
from corral.config.model import Settings
from corral.config.server import Sources
from corral.core import system
from corral.core.errors import CorralError, InvalidRequestError
from corral.core.files import cache_folder, home_folder
from corral.core.keys import FILE_NAME

# An agent's instructions and tools alone take up to 20,000 tokens.
_LEAST_USEFUL_CONTEXT = 32768


@flags_for("settings", Settings)
@flags_for("sources", Sources)
def launch(
    agent: Annotated[
        Literal["claude", "codex", "opencode"],
        typer.Argument(metavar="AGENT", help="claude, codex or opencode."),
    ],
    model: Model,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENTS]", help="The agent's own arguments.")
    ] = None,
    host: Host = DEFAULT_PLACE.host,
    port: Port = DEFAULT_PLACE.port,
    key: Key = None,
    yes: Yes = False,
    *,
    sources: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Run a coding agent with a local model.

    A running server is used if it has the model and no setting is given. Otherwise one is started, and stops with
    the agent. None of the agent's files is changed. The exit status is the agent's.
    """
    if not (program := shutil.which(agent)):
        raise InvalidRequestError(
            f"{agent} is not on the PATH. Install it with `npm install -g {AGENTS[agent].package}`."
        )
    interrupt_on(signal.SIGINT, signal.SIGTERM, system.HANGUP)
    server = Server(host, port, key)
    connector = Connector(server, sources, settings, yes)
    name, served = connector.locate(model)
    with ExitStack() as stack:
        if not served:
            file = open_catalog(sources, **settings).resolve(name)
            server = stack.enter_context(_own_server(name, server, sources | settings))
            served = server.find(file.name)
            assert served
        facts = connector.load_on(server, served).facts
        if facts.kind != "chat":
            raise InvalidRequestError(
                f"{served.name} has no chat template. Choose a model that can call tools."
            )
        if facts.context < _LEAST_USEFUL_CONTEXT:
            complain(
                f"The context is {facts.context} tokens, and an agent needs about {_LEAST_USEFUL_CONTEXT}."
            )
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="corral-launch-")))
        target = Target(server.url, server.key or "none", served.name, facts.context, facts.sees, scratch)
        call = AGENTS[agent].invoke(target)
        status = _run_agent([program, *call.arguments, *(arguments or ())], call.variables)
    raise typer.Exit(status)


def _run_agent(command: list[str], variables: dict[str, str]) -> int:
    """Run the agent in this terminal, and return its exit status as a shell would."""
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the agent, which gets it too.
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            status = process.wait()
        finally:
            process.terminate()
    return status if status >= 0 else 128 - status


@contextmanager
def _own_server(model: str, wanted: Server, flags: dict[str, Any]) -> Iterator[Server]:
    """Serve a model on loopback, on the wanted port if that is free. Its log goes to a file, not over the agent."""
    has_named_keys = "CORRAL_KEYS_FILE" in os.environ or (home_folder() / FILE_NAME).exists()
    key = wanted.key or (secrets.token_urlsafe() if has_named_keys else None)
    server = Server(DEFAULT_PLACE.host, _free_port(wanted.port), key)
    log_path = cache_folder() / f"launch-{server.port}.log"
    log_path.parent.mkdir(parents=True, exist_ok=True)
    tell(f"Starting a server, whose log is {log_path}.")
    words = _as_flags(flags | {"host": server.host, "port": server.port})
    with log_path.open("wb") as log:
        process = system.start_python(
            ["-P", "-m", "corral", "serve", *words, "--", model],
            dict(os.environ) | ({"CORRAL_API_KEY": key} if key else {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        while not _is_ready(server):
            if process.poll() is not None:
                last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                raise CorralError(f"The server did not start. {last_line.removeprefix('corral: ')}")
            time.sleep(POLL_SECONDS)
        yield server
    finally:
        process.terminate()
        process.wait()


def _is_ready(server: Server) -> bool:
    with suppress(NoServerError):
        return server.names() is not None
    return False


def _free_port(wanted: int) -> int:
    try:
        listener = socket.create_server((DEFAULT_PLACE.host, wanted))
    except OSError:
        listener = socket.create_server((DEFAULT_PLACE.host, 0))
    with listener:
        return int(listener.getsockname()[1])


def _as_flags(values: dict[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield from (f"--{flag}={item}" for item in (value if isinstance(value, list) else [value]))
