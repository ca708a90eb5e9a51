"""Runs the application on a port, under uvicorn, on a thread of its own."""

import asyncio
import gc
import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from corral.config.server import ListenConfig
from corral.core import system
from corral.core.errors import CorralError, InvalidRequestError
from corral.server.app import create_app
from corral.server.state import AppState

log = logging.getLogger(__name__)

# Connections leave this many descriptors, or half of a very low limit, for model files and the workers' pipes.
_RESERVED_DESCRIPTORS = 128
_CHECK_SECONDS = 0.5


@contextmanager
def listening(state: AppState, place: ListenConfig) -> Iterator[str]:
    """Serve, and give the server's URL. On leaving, running requests get `drain_seconds`, and the engine closes."""
    descriptors = system.raise_descriptor_limit()
    config = uvicorn.Config(
        create_app(state),
        http=_protocol(most_connections=max(descriptors - _RESERVED_DESCRIPTORS, descriptors // 2)),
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
    with _bind(host, place.port) as listener, _failing_with_its_threads(state):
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
    """Mark the server as ready, say where it is, and block. Raise if one of its threads dies."""
    gc.freeze()  # A full collection holds up every request, and need not walk the modules.
    state.ready = True
    log.info("Serving %s: the web page, and OpenAI's API under /v1. Ctrl-C stops.", url)
    while not state.failure:
        time.sleep(
            _CHECK_SECONDS
        )  # Ctrl-C interrupts a sleep on every system, but not a wait for a lock on Windows.
    raise CorralError(state.failure)


@contextmanager
def _failing_with_its_threads(state: AppState) -> Iterator[None]:
    """Fail the server if one of Corral's threads dies, so that a service manager starts a whole one."""

    def on_death(death: threading.ExceptHookArgs) -> None:
        name = death.thread.name if death.thread else ""
        log.error("The thread %s died.", name, exc_info=death.exc_value)
        if name.startswith("corral-"):
            state.failure = f"The server stops, since its thread {name} died of {death.exc_value!r}."

    usual, threading.excepthook = threading.excepthook, on_death
    try:
        yield
    finally:
        threading.excepthook = usual


def _protocol(most_connections: int) -> type[asyncio.Protocol]:
    """Make an HTTP protocol that closes the oldest idle connection when there are too many, or else the new one."""
    by_age: dict[Any, None] = {}

    class Protocol(AutoHTTPProtocol):  # type: ignore[misc,valid-type]
        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            by_age[self] = None
            if len(by_age) > most_connections:
                idle = next(one for one in by_age if not one.cycle or one.cycle.response_complete)
                del by_age[idle]
                idle.shutdown()

        def connection_lost(self, error: Exception | None) -> None:
            by_age.pop(self, None)
            super().connection_lost(error)

    return Protocol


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
