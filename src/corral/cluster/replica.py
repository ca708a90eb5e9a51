"""One replica of a cluster: an engine that keeps one model loaded, and takes its requests from the ingress."""

import asyncio
import logging
import math
import sys
import uuid
from collections.abc import AsyncIterator
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

from corral.client.async_engine import AsyncEngine, from_any_thread
from corral.cluster import ray_patches
from corral.cluster.prefix_affinity import PrefixHashes
from corral.core.events import Done, Event, Failed
from corral.core.stats import ModelCounters, ModelStatus
from corral.runtime import ipc
from corral.runtime.transport import RequestHandle, refresh_stats

# A replica waits this long for its worker's stats, which is less than the ingress waits for all replicas.
_STATS_SECONDS = 0.15


class Report(NamedTuple):
    """What a replica tells the ingress about itself."""

    replica: str
    warnings: list[str]
    """The warnings of the model's load, which would otherwise stay in Ray's log files."""
    statuses: list[ModelStatus]
    counters: list[ModelCounters]


class Replica:
    """The class that Ray Serve runs in each replica."""

    async def __init__(self, model: str, keywords: dict[str, Any]) -> None:  # type: ignore[misc]
        """Load the model. Ray Serve awaits this, and sends no request until it returns."""
        ray_patches.keep_on_loopback()
        self._id = uuid.uuid4().hex
        self._handles: dict[str, RequestHandle] = {}
        self._engine = AsyncEngine(**keywords)
        logging.getLogger("corral").addHandler(records := BufferingHandler(sys.maxsize))
        await self._engine.load(model, keep_alive=math.inf)
        logging.getLogger("corral").removeHandler(records)
        self._warnings = [one.getMessage() for one in records.buffer if one.levelno >= logging.WARNING]
        self._model = await asyncio.to_thread(self._engine.resolver.look_up, model, trusted=True)

    async def run(
        self, request_id: str, packed: bytes, tenant: str, hashes: PrefixHashes
    ) -> AsyncIterator[bytes]:
        """Run a request that the ingress has packed, and yield its events. `hashes` is only for the router.

        Each yield costs a message of Ray's, so it holds all the events that have come since the last.
        """
        queue: asyncio.Queue[list[Event]] = asyncio.Queue()
        handle = RequestHandle(self._model, None, from_any_thread(queue.put_nowait), keep_alive=math.inf)
        handle.packed, handle.tenant = packed, tenant
        self._handles[request_id] = handle
        try:
            self._engine.transport.submit(handle)
            while True:
                events = await queue.get()
                while not queue.empty():
                    events = events + queue.get_nowait()
                yield ipc.pack(events)
                if isinstance(events[-1], Done | Failed):
                    return
        finally:
            self._handles.pop(request_id, None)
            self._engine.transport.cancel(handle)

    async def abort(self, request_id: str) -> None:
        """End a request early, if this replica runs it."""
        if handle := self._handles.get(request_id):
            self._engine.transport.abort(handle)

    async def report(self) -> Report:
        transport = self._engine.transport
        await refresh_stats(transport, _STATS_SECONDS)
        return Report(self._id, self._warnings, transport.statuses(), list(transport.counters().values()))

    def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()
