"""Starts the replicas from this process, on a Ray of its own or on an existing one, and ends what it started."""

import logging
import os
import re
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from corral.cluster.config import ClusterConfig
from corral.core.errors import CorralError, InvalidRequestError
from corral.runtime import machine
from corral.runtime.resolver import anchored

log = logging.getLogger(__name__)

# Only requests and their events pass through it. Ray's own default is a third of the machine's memory.
_OBJECT_STORE_BYTES = 512 * 2**20
_CONNECT_SECONDS = 10


def prepare(config: ClusterConfig, address: str | None) -> ClusterConfig:
    """Set Ray's variables, and settle what depends on where Ray runs. Call this before Ray is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address:  # There, the replicas have another working folder.
        return replace(config, model=anchored(config.model), settings=config.settings.anchored(Path()))
    os.environ |= {
        # Despite its name, this is what keeps a node on loopback, on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Whoever reaches Ray's ports can run code, and the machine's other users reach loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    threads = config.settings.threads or max(machine.usable_cores() // config.layout.most_replicas, 1)
    return replace(config, settings=config.settings.model_copy(update={"threads": threads}))


@contextmanager
def running(config: ClusterConfig, address: str | None) -> Iterator[Any]:
    """Start the replicas, and give Ray Serve's handle to them once all have loaded the model."""
    import ray
    from ray import serve

    from corral.cluster import deployments

    logging.getLogger("ray.serve").disabled = True
    name = f"corral-{secrets.token_hex(4)}"
    with ExitStack() as stack:
        if address:
            stack.callback(ray.shutdown)
            _join(address)
            log.info("The replicas start once Ray has room for them; `serve status` says what they lack.")
        else:
            # Ray's own folder is open to all users and never cleared. TMPDIR may be too long for its sockets.
            place = os.getenv("RAY_TMPDIR", "/tmp")
            folder = stack.enter_context(
                TemporaryDirectory(prefix="corral-", dir=place, ignore_cleanup_errors=True)
            )
            stack.callback(ray.shutdown)
            _start_local(config, f"{folder}/ray")
        stack.callback(serve.delete, name)
        yield _deploy(deployments.replicas(config), name)


def _start_local(config: ClusterConfig, folder: str) -> None:
    """Start a Ray of our own, which stays on loopback and contacts no other host."""
    import ray
    from ray import serve

    from corral.cluster import ray_patches

    layout = config.layout
    with ray_patches.without_api_server():
        _init(
            "local",
            num_cpus=layout.most_replicas * (config.settings.threads or 1),
            object_store_memory=_OBJECT_STORE_BYTES,
            resources={"TPU": 0},  # Ray would ask Google's metadata service about any that it finds.
            include_dashboard=False,
            _temp_dir=folder,
        )
    if (found := ray.cluster_resources().get("GPU", 0)) < (wanted := layout.replicas * layout.replica_gpus):
        raise InvalidRequestError(
            f"The replicas need {wanted:g} GPUs, and Ray finds {found:g}. Lower --replica-gpus."
        )
    serve.start(proxy_location="Disabled")


def _join(address: str) -> None:
    import ray

    if not re.fullmatch(r"auto|[^/]+:\d{1,5}", address):
        raise InvalidRequestError("--address takes the head node's HOST:PORT, or auto.")
    try:
        if address != "auto":  # Ray would keep trying for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        _init(address)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise CorralError(
            f"Cannot join a Ray cluster at {address} ({_first_line(error)}). "
            "Run this on one of its nodes, or leave out --address."
        ) from None


def _init(address: str, **options: Any) -> None:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler prints a stack and aborts.


def _deploy(application: Any, name: str) -> Any:
    from ray import serve
    from ray.exceptions import RayError

    from corral.cluster import ray_patches

    try:
        return serve.run(application, name=name, route_prefix=None)
    except KeyboardInterrupt:
        ray_patches.delete_without_draining(name)
        raise
    except (RayError, TimeoutError) as error:
        raise CorralError(
            f"Ray Serve did not start ({_first_line(error)}). See `ray status`, and try again."
        ) from None
    except RuntimeError as error:
        # Ray gives a replica's error only as the text of its traceback.
        failed = serve.status().applications.get(name)
        told = "".join(one.message for one in failed.deployments.values()) if failed else ""
        own = re.findall(r"^corral\.core\.errors\.\w+: (.*)", told, re.MULTILINE)
        last_line = (told or str(error)).strip().rpartition("\n")[2]
        raise CorralError(own[-1] if own else f"The replicas did not start: {last_line}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
