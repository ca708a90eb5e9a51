"""The `corral serve` command."""

import logging
import signal
from contextlib import closing, suppress
from typing import Annotated, Any

import typer

from corral.catalog.modelfiles.kobold import ServerKeys, read_server_keys
from corral.cli import unused_gpu
from corral.cli.completion import complete_model
from corral.cli.flags import MODEL_HELP, flags_for
from corral.cli.localai import with_localai_flags
from corral.cli.naming import Yes, expand, obtain
from corral.cli.terminal import interrupt_on
from corral.client.async_engine import AsyncEngine
from corral.client.base import load_blocking
from corral.config.model import Settings
from corral.config.server import AuthConfig, Hosting, ListenConfig, LogConfig, RequestLimits, Sources
from corral.core.errors import InvalidRequestError
from corral.runtime.survey import take_survey
from corral.runtime.worker_handle import start_worker_ahead

log = logging.getLogger(__name__)


@with_localai_flags
@flags_for("settings", Settings)
@flags_for("logs", LogConfig)
@flags_for("limits", RequestLimits)
@flags_for("hosting", Hosting)
@flags_for("access", AuthConfig)
@flags_for("sources", Sources)
@flags_for("where", ListenConfig)
def serve(
    models: Annotated[
        list[str] | None, typer.Argument(help=MODEL_HELP, metavar="MODEL", autocompletion=complete_model)
    ] = None,
    yes: Yes = False,
    *,
    where: dict[str, Any],
    sources: dict[str, Any],
    access: dict[str, Any],
    hosting: dict[str, Any],
    limits: dict[str, Any],
    logs: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Serve models over HTTP, with a web page.

    One port has the APIs of OpenAI, Anthropic, Ollama, KoboldCpp, llama-server and LocalAI. The models named here
    are loaded now, and those that `corral list` shows when a request names them. If the first is a .kcpps file, its
    port and password are the defaults of --port and --api-key.
    """
    if models:
        start_worker_ahead()
    from corral.server.listener import listening, serve_until_interrupted
    from corral.server.observability.logging import logging_to_stderr
    from corral.server.state import AppState

    interrupt_on(signal.SIGINT, signal.SIGTERM)
    saved = read_server_keys(models[0]) if models else ServerKeys()
    place = ListenConfig.from_keywords({"port": saved.port or None} | where)
    access = {"api_key": [saved.password]} | access if saved.password else access

    log_config = LogConfig.from_keywords(logs)
    auth, request_limits = AuthConfig.from_keywords(access), RequestLimits.from_keywords(limits)
    engine = AsyncEngine(trust_names=False, **sources, **hosting, **settings)
    state = AppState(engine, host=place.host, auth=auth, limits=request_limits, logs=log_config)
    with (
        logging_to_stderr(log_config),
        closing(engine),
        listening(state, place) as url,
        suppress(KeyboardInterrupt),
    ):
        if not settings.get("accelerator"):
            _warn_of_unused_gpu()
        for model in models or ():
            _load(engine, obtain(engine.catalog, expand(engine.catalog, model), yes=yes))
        if (default := engine.default_model) and all(file.name != default for file in engine.loaded):
            _load(engine, default)
        if not engine.loaded:
            log.info(
                "No model is loaded. A request loads one that `corral list` shows; `corral pull` adds one."
            )
        serve_until_interrupted(state, url)


def _warn_of_unused_gpu() -> None:
    # The survey takes a process, so it comes second.
    if not (advice := unused_gpu.advice()) or isinstance(survey := take_survey(), str):
        return
    if not any(device.is_gpu for device in survey.devices):
        log.warning("%s. %s To stay on the CPU without this warning, give --accelerator cpu.", *advice)


def _load(engine: AsyncEngine, model: str) -> None:
    """Load a model that was named on the command line, so that Ctrl-C can interrupt it."""
    resolved = engine.resolver.look_up(model, trusted=True)
    file = resolved.file
    if twin := next((other for other in engine.loaded if other.name == file.name and other != file), None):
        raise InvalidRequestError(
            f"{twin.path} and {file.path} are both named {file.name}. Rename one of them."
        )
    load_blocking(engine, resolved)
