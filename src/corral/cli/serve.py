"""`corral serve`."""

import asyncio
import logging
import signal
import threading
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from corral.catalog.formats.kobold_server import Server, server_of
from corral.cli.flags import MODEL_HELP, DrainSeconds, Host, ModelsDir, flags_for
from corral.cli.localai import with_localai_flags
from corral.cli.terminal import interrupt_on
from corral.client.async_engine import AsyncEngine
from corral.core.access import Access, RequestLimits
from corral.core.errors import InvalidRequestError
from corral.core.hosting import Hosting
from corral.core.logs import Logs
from corral.core.settings import Settings

_PORT = 8080
_PORT_HELP = f"0: any free one. Default: {_PORT}, or that of a .kcpps file that is the first model."

log = logging.getLogger(__name__)


@with_localai_flags
@flags_for("settings", Settings)
@flags_for("logs", Logs)
@flags_for("limits", RequestLimits)
@flags_for("hosting", Hosting)
@flags_for("access", Access)
def serve(
    models: Annotated[list[str] | None, typer.Argument(help=MODEL_HELP, metavar="[MODEL ...]")] = None,
    host: Host = "127.0.0.1",
    port: Annotated[int | None, typer.Option(envvar="CORRAL_PORT", min=0, max=65535, help=_PORT_HELP)] = None,
    models_dir: ModelsDir = None,
    config_file: Annotated[
        list[Path] | None,
        typer.Option(
            envvar="CORRAL_CONFIG_FILE",
            metavar="FILE",
            help="A file that describes one model or a list of them.",
        ),
    ] = None,
    drain_seconds: DrainSeconds = 5,
    *,
    access: dict[str, Any],
    hosting: dict[str, Any],
    limits: dict[str, Any],
    logs: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Serve the APIs of OpenAI, Anthropic, Ollama, KoboldCpp, llama-server and LocalAI, and a web page.

    The models named here are loaded now. Those that `corral list` shows are loaded when a request names them.
    """
    from corral.server.access import Policy
    from corral.server.listener import listening
    from corral.server.monitoring import Monitor, WatchedEngine, logging_to_stderr
    from corral.server.service import Service

    interrupt_on(signal.SIGINT, signal.SIGTERM)
    saved = server_of(models[0]) if models else Server()
    port = (saved.port or _PORT) if port is None else port
    access = {"api_key": [saved.password]} | access if saved.password else access

    logged = Logs.from_keywords(logs)
    rules, bounds = Access.from_keywords(access), RequestLimits.from_keywords(limits)
    engine = WatchedEngine(
        bounds,
        share_cache=rules.share_cache,
        models_dir=models_dir,
        config_file=config_file,
        **hosting,
        **settings,
    )
    service = Service(engine, Policy(rules, bounds, host, engine.catalog.home), Monitor(engine, logged))
    with (
        logging_to_stderr(logged),
        closing(engine),
        listening(service, host, port, drain_seconds) as url,
        suppress(KeyboardInterrupt),
    ):
        for model in models or ():
            _load(engine, model)
        if (default := engine.default_model) and all(file.name != default for file in engine.loaded):
            _load(engine, default)
        service.ready = True
        log.info("Serving %s/v1 (Ctrl-C stops).", url)
        threading.Event().wait()


def _load(engine: AsyncEngine, model: str) -> None:
    # Here and not on the engine's thread, so that Ctrl-C stops a download.
    file = engine.catalog.resolve(model)
    if twin := next((other for other in engine.loaded if other.name == file.name and other != file), None):
        raise InvalidRequestError(
            f"{twin.path} and {file.path} are both named {file.name}. Rename one of them."
        )
    # Not asyncio.run, which would wait for the load to end before it let Ctrl-C through.
    with closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(engine.load(model))
