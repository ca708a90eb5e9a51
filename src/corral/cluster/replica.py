"""What each replica runs: an engine with one model, and no door."""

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
from corral.runtime.transport import RequestHandle

# Less than the ingress waits for all of them.
_PULSE_SECONDS = 0.15


class Report(NamedTuple):
    replica: str
    warnings: list[str]
    """Those of the load, which would otherwise stay in Ray's log files."""
    statuses: list[ModelStatus]
    vitals: list[ModelCounters]


class Replica:
    async def __init__(self, model: str, keywords: dict[str, Any]) -> None:  # type: ignore[misc]
        """Ray Serve awaits this, and sends no request until it returns."""
        ray_patches.keep_on_loopback()
        self._id = uuid.uuid4().hex
        self._engine = _Engine(**keywords)
        self._warnings = await self._engine.hold(model)

    async def run(self, packed: bytes, tenant: str, trail: PrefixHashes) -> AsyncIterator[bytes]:
        """`trail` is only for the router."""
        async for events in self._engine.bunches(packed, tenant):
            yield ipc.pack(events)

    async def report(self) -> Report:
        return Report(self._id, self._warnings, *await self._engine.figures())

    def __del__(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.close()


class _Engine(AsyncEngine):
    async def hold(self, model: str) -> list[str]:
        """Gives the load's warnings."""
        logging.getLogger("corral").addHandler(heard := BufferingHandler(sys.maxsize))
        await self.load(model, keep_alive=math.inf)
        logging.getLogger("corral").removeHandler(heard)
        self._held = await self._target(model, trusted=True)
        return [record.getMessage() for record in heard.buffer if record.levelno >= logging.WARNING]

    async def bunches(self, packed: bytes, tenant: str) -> AsyncIterator[list[Event]]:
        """Each costs a message of Ray's, so it holds all that has come since the last."""
        inbox: asyncio.Queue[list[Event]] = asyncio.Queue()
        ticket = RequestHandle(self._held, None, from_any_thread(inbox.put_nowait), math.inf)
        ticket.packed, ticket.tenant = packed, tenant
        with self._submitted(ticket):
            while True:
                events = await inbox.get()
                while not inbox.empty():
                    events = events + inbox.get_nowait()
                yield events
                if isinstance(events[-1], Done | Failed):
                    return

    async def figures(self) -> tuple[list[ModelStatus], list[ModelCounters]]:
        if pulses := [asyncio.wrap_future(pulse) for pulse in self._workers.probe()]:
            await asyncio.wait(pulses, timeout=_PULSE_SECONDS)
        return self.status(), list(self._workers.vitals.values())
