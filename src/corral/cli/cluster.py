"""The `corral cluster` command."""

import asyncio
import logging
import signal
from contextlib import ExitStack, closing, suppress
from typing import Annotated, Any

import typer

from corral.cli.flags import Model, flags_for
from corral.cli.terminal import interrupt_on
from corral.cluster import require_ray
from corral.cluster.config import HOSTING, ClusterConfig, Layout
from corral.config.model import Settings
from corral.config.server import AuthConfig, Hosting, ListenConfig, LogConfig, RequestLimits
from corral.core import system

log = logging.getLogger(__name__)

_ADDRESS_HELP = (
    "An existing Ray cluster: its head node's HOST:PORT, or auto. Default: a new Ray on this machine."
)


@flags_for("settings", Settings)
@flags_for("logs", LogConfig)
@flags_for("limits", RequestLimits)
@flags_for("hosting", Hosting, *HOSTING)
@flags_for("access", AuthConfig)
@flags_for("layout", Layout)
@flags_for("where", ListenConfig)
def cluster(
    model: Model,
    address: Annotated[str | None, typer.Option(envvar="CORRAL_RAY_ADDRESS", help=_ADDRESS_HELP)] = None,
    *,
    where: dict[str, Any],
    layout: dict[str, Any],
    access: dict[str, Any],
    hosting: dict[str, Any],
    limits: dict[str, Any],
    logs: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Serve one model from several replicas, on Ray Serve.

    The APIs are those of `corral serve`. The settings and --memory apply to each replica.
    """
    require_ray()
    from corral.cluster import launch

    config = ClusterConfig.of({"model": model} | layout | access | hosting | limits | logs | settings)
    with suppress(KeyboardInterrupt):
        _serve(launch.prepare(config, address), address, ListenConfig.from_keywords(where))


def _serve(config: ClusterConfig, address: str | None, place: ListenConfig) -> None:
    from corral.cluster import launch
    from corral.cluster.ingress import Ingress
    from corral.server.listener import listening, serve_until_interrupted
    from corral.server.observability.logging import logging_to_stderr

    # A closed terminal must not leave the application deployed.
    interrupt_on(signal.SIGINT, signal.SIGTERM, system.HANGUP)
    ingress = Ingress(config, place.host)
    # The port opens before the replicas start, and closes before they stop.
    with (
        logging_to_stderr(config.logs),
        ExitStack() as ray,
        listening(ingress.state, place) as url,
    ):
        ingress.resolve_model()
        log.info("Starting Ray Serve, with replicas: %d.", config.layout.replicas)
        handle = ray.enter_context(launch.running(config, address))
        with closing(asyncio.new_event_loop()) as loop:
            loop.run_until_complete(ingress.connect(handle))
        serve_until_interrupted(ingress.state, url)
