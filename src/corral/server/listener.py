"""Runs the application on a port, under uvicorn, on a thread of its own."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from corral.config.server import ListenConfig
from corral.core.errors import InvalidRequestError
from corral.server.app import create_app
from corral.server.state import AppState

log = logging.getLogger(__name__)


@contextmanager
def listening(state: AppState, place: ListenConfig) -> Iterator[str]:
    """Serve, and give the server's URL. On leaving, running requests get `drain_seconds`, and the engine closes."""
    config = uvicorn.Config(
        create_app(state),
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        # This is longer than clients keep an idle connection, so that none sends on one that is just closing.
        timeout_keep_alive=120,
    )
    server = uvicorn.Server(config)
    host = place.host
    with _bind(host, place.port) as listener:
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]], name="corral-http", daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(place.drain_seconds)
            state.engine.close()  # What is still running now ends in an error that its client can read.
            thread.join(1)


def serve_until_interrupted(state: AppState, url: str) -> None:
    """Mark the server as ready, say where it is, and block."""
    state.ready = True
    log.info("Serving %s: the web page, and OpenAI's API under /v1. Ctrl-C stops.", url)
    while True:
        time.sleep(3600)  # Ctrl-C interrupts a sleep on every system, but not a wait for a lock on Windows.


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InvalidRequestError(
            f"Cannot listen on {host} port {port} ({reason}). Choose another with --host or --port."
        ) from None
    # Each connection inherits this. asyncio sets it only on sockets that it made itself.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
