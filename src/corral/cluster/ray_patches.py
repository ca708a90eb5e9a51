"""Every use of Ray's private interfaces, which is why Ray is pinned to one minor version.

Each patch closes a port or prevents a request that Ray has no setting for. If a new Ray has moved what a patch
replaces, importing this module fails, so that the cluster never starts without its patches.
"""

import importlib
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import serve

from corral.core.errors import CorralError

_POLL_SECONDS = 0.2


def _private(module: str, *attributes: str) -> Any:
    """Return what holds the last of `attributes`, having checked that this Ray still has that attribute."""
    try:
        owner = importlib.import_module(module)
        for name in attributes[:-1]:
            owner = getattr(owner, name)
        getattr(owner, attributes[-1])
    except (ImportError, AttributeError):
        raise CorralError(
            f"Ray {ray.__version__} has no {module}.{'.'.join(attributes)}, which a cluster needs. "
            "Install the version that Corral's extra `ray` asks for."
        ) from None
    return owner


_Node = _private("ray._private.node", "Node", "start_api_server")
_replica = _private("ray.serve._private.replica", "add_port_to_grpc_server")


@contextmanager
def without_api_server() -> Iterator[None]:
    """Keep `ray.init` from starting Ray's API server.

    Even with no dashboard and no usage reporting, that process would ask three clouds' metadata addresses.
    """
    original = _Node.start_api_server
    _Node.start_api_server = lambda *_, **__: None
    try:
        yield
    finally:
        _Node.start_api_server = original


def keep_on_loopback() -> None:
    """Bind this replica's gRPC port to loopback, if its node is on loopback.

    Ray Serve opens that port on every address. Call this in the replica's constructor, after which the port opens.
    """
    if ray.util.get_node_ip_address() == "127.0.0.1":
        add_port = _replica.add_port_to_grpc_server
        _replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def delete_without_draining(application: str) -> None:
    """Delete an application whose replicas have not started. Serve would give each its whole time to drain."""
    serve.delete(application, _blocking=False)
    while application in serve.status().applications:
        for actor in ray.util.list_named_actors(all_namespaces=True):
            if f"::{application}#" in actor["name"]:
                with suppress(ValueError):  # It has just gone.
                    ray.kill(ray.get_actor(**actor))
        time.sleep(_POLL_SECONDS)
