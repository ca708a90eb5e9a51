"""Serves one model from many replicas, on Ray Serve. Ray is imported only when a cluster is built."""

from collections.abc import Mapping
from typing import Any

from corral.cluster.config import ClusterConfig
from corral.core import extras


def require_ray() -> None:
    extras.require("A cluster", "ray")


def app(args: Mapping[str, Any]) -> Any:
    """Build the application that `serve deploy` takes as `corral.cluster:app`.

    `args` are the flags of `corral cluster`, by name.
    """
    require_ray()
    from corral.cluster import deployments

    return deployments.with_ingress(ClusterConfig.of(args))
