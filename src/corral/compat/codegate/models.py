"""Models by their paths, each loaded as its latest call asks."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from corral.client.engine import Engine
from corral.client.streams import Closed
from corral.core.errors import InvalidRequestError, ModelError, ModelNotFoundError
from corral.core.events import Event
from corral.core.requests import Request

_IDLE = "30m"


class Models:
    """Safe from any thread."""

    def __init__(self, **settings: Any) -> None:
        self._engine = Engine(keep_alive=_IDLE, **settings)
        self._turns: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._contexts: dict[str, int] = {}

    def start(
        self, path: str, n_ctx: int, n_gpu_layers: int, request: Request, closed: Closed
    ) -> Iterator[Event]:
        """Blocks until the model is loaded and has taken the request."""
        # Or the engine would take the path for the name of something to download.
        if not os.path.exists(path):  # noqa: PTH110 (never raises)
            raise InvalidRequestError(f"Model path does not exist: {path}")
        path = os.path.realpath(path)
        # Settings belong to the model, so no other call may change them between the load and the request.
        with self._turns[path]:
            self._load(path, n_ctx, n_gpu_layers)
            events = self._engine.events(path, request, closed)
            return chain([*islice(events, 1)], events)

    def _load(self, path: str, n_ctx: int, n_gpu_layers: int) -> None:
        """A request holds itself to its `n_ctx`, so a smaller one costs no reload. 0 is the model's own."""
        context = n_ctx and max(n_ctx, self._contexts.get(path, 0))
        gpu_layers = None if n_gpu_layers == -1 else n_gpu_layers
        try:
            self._engine.load(path, context=context or None, gpu_layers=gpu_layers)
        except (ModelError, ModelNotFoundError) as error:
            raise InvalidRequestError(f"Failed to load model from file: {error}") from error
        self._contexts[path] = context

    def close(self) -> None:
        self._engine.close()
