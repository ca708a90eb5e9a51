"""The deployments that Ray Serve places, watches, restarts and scales: the replicas, and the ingress."""

import asyncio
from contextlib import ExitStack
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from corral.cluster import ray_patches
from corral.cluster.config import ClusterConfig
from corral.cluster.ingress import Ingress
from corral.cluster.prefix_router import PrefixRouter
from corral.cluster.replica import Replica
from corral.server.app import create_app
from corral.server.observability.logging import logging_to_stderr

# Requests wait in the engines, which share them fairly among tenants, and the ingress's own limits bound them.
_REQUESTS_AT_ONCE = 10_000
_DRAIN_SECONDS = 600
_HEALTH_SECONDS = 2
_QUIET = {"enable_access_log": False}


def replicas(config: ClusterConfig) -> serve.Application:
    """Build the application of the replicas alone, for an ingress that runs outside Ray."""
    deployment = serve.deployment(
        Replica,
        request_router_config=RequestRouterConfig(request_router_class=PrefixRouter),
        max_ongoing_requests=_REQUESTS_AT_ONCE,
        max_constructor_retry_count=2,
        health_check_period_s=_HEALTH_SECONDS,
        graceful_shutdown_timeout_s=_DRAIN_SECONDS,
        logging_config=_QUIET,
        **_placement(config),
        **_count(config),
    )
    return deployment.bind(config.model, config.engine_keywords)


def with_ingress(config: ClusterConfig) -> serve.Application:
    """Build the application of the replicas behind one ingress.

    There is only one, since it holds the stored responses, the generations to abort and each tenant's counts.
    """
    deployment = serve.deployment(
        serve.ingress()(IngressDeployment),
        name="Ingress",
        num_replicas=1,
        max_ongoing_requests=_REQUESTS_AT_ONCE,
        max_constructor_retry_count=2,
        logging_config=_QUIET,
    )
    return deployment.bind(config, replicas(config))


def _placement(config: ClusterConfig) -> dict[str, Any]:
    """Say what Ray reserves for a replica. Without `threads` an engine takes all cores, so it gets a whole node."""
    threads = config.settings.threads
    reserved = {"ray_actor_options": {"num_cpus": threads or 1, "num_gpus": config.layout.replica_gpus}}
    return reserved if threads else reserved | {"max_replicas_per_node": 1}


def _count(config: ClusterConfig) -> dict[str, Any]:
    layout = config.layout
    if not layout.max_replicas:
        return {"num_replicas": layout.replicas}
    bounds = {"min_replicas": layout.replicas, "max_replicas": layout.max_replicas}
    return {"autoscaling_config": bounds | {"target_ongoing_requests": layout.target_requests}}


class IngressDeployment:
    """The class that Ray Serve runs as the ingress."""

    async def __init__(self, config: ClusterConfig, handle: DeploymentHandle) -> None:  # type: ignore[misc]
        ray_patches.keep_on_loopback()
        self._until_stopped = ExitStack()
        self._until_stopped.enter_context(logging_to_stderr(config.logs))
        # Serve's proxy listens where its own configuration says, so that counts as everywhere.
        ingress = Ingress(config, host="0.0.0.0")
        self._state = ingress.state
        self._until_stopped.callback(self._state.engine.close)
        await asyncio.to_thread(ingress.resolve_model)
        await ingress.connect(handle)
        self._state.ready = True

    def __serve_build_asgi_app__(self) -> ASGIApp:
        routes, nothing = create_app(self._state), Router()

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            # Serve also passes on lifespan events and WebSockets, which a single server turns off.
            await (routes if scope["type"] == "http" else nothing)(scope, receive, send)

        return app

    def __del__(self) -> None:
        self._until_stopped.close()
