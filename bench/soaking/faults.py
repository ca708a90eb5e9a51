"""The faults that the soak test causes: killed workers, a server without descriptors, and replaced weights."""

import asyncio
import random
import resource
import shutil
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.processes import workers_of
from tests.serving import Server

VERSIONS = (0, 1)
"""Each model has weights from these seeds, which take turns under its name."""
DESCRIPTORS = 1024
_SHORTAGE_SECONDS = 2
# The server looks at a model's files at most ten times a second.
_NOTICE_SECONDS = 0.15


@dataclass
class FaultSchedule:
    """The phases of the run, and the faults so far. Swaps and faults stop at `steady_from`."""

    models: list[str]
    steady_from: float
    end: float
    kills: list[tuple[str, float]] = field(default_factory=list)
    shortages: list[float] = field(default_factory=list)
    """The moments at which the server was left without descriptors."""
    replacements: list[tuple[str, float]] = field(default_factory=list)

    def model(self, rng: random.Random) -> str:
        """Choose a model for a request. The last one cannot be loaded beside the others, so it forces a swap."""
        swaps = time.monotonic() < self.steady_from and rng.random() < 0.002
        return self.models[-1] if swaps else rng.choice(self.models[:-1])

    def excuse(self, model: str, sent_at: float, reply: str | None) -> str | None:
        """Name the fault that explains a failure, if one does. `reply` is None if the connection was refused."""
        # A request may be sent after a kill, before the server knows.
        if (
            reply
            and "ended (Killed" in reply
            and any(name == model and at > sent_at - 5 for name, at in self.kills)
        ):
            return "killed"
        is_short = any(at + _SHORTAGE_SECONDS + 1 > sent_at for at in self.shortages)
        return "turned away" if is_short and (reply is None or "many open files" in reply) else None

    def versions_since(self, model: str, sent_at: float) -> set[int]:
        """Return the versions of a model's weights that have been in place since a request was sent."""
        moments = [at for name, at in self.replacements if name == model]
        earlier = sum(at < sent_at - _NOTICE_SECONDS for at in moments)
        return {count % len(VERSIONS) for count in range(earlier, len(moments) + 1)}


def put_in_place(folder: Path, model: str, version: int) -> None:
    """Replace a model's file as `mv` does."""
    Path(shutil.copy(folder / f"{model}.{version}", folder / "next")).replace(folder / f"{model}.gguf")


class Faults:
    """Causes one kind of fault after another."""

    def __init__(self, server: Server, folder: Path, schedule: FaultSchedule, rng: random.Random) -> None:
        self._server, self._folder, self._schedule, self._rng = server, folder, schedule, rng

    async def cause(self, every: float) -> None:
        """Cause a fault about `every` seconds, until the steady phase nears."""
        kinds: list[Callable[[], Awaitable[None]]] = [self._replace, self._kill, self._exhaust_descriptors]
        while time.monotonic() + 1.5 * every + 2 * _SHORTAGE_SECONDS < self._schedule.steady_from:
            await asyncio.sleep(self._rng.uniform(0.5, 1.5) * every)
            await kinds[0]()
            kinds.append(kinds.pop(0))

    async def _kill(self) -> None:
        models = (await asyncio.to_thread(self._server.http.get, "/corral/models")).json()["models"]
        if victims := [model for model in models if model["state"] in ("loading", "busy")]:
            victim = self._rng.choice(victims)
            for worker in workers_of(self._server.process.pid):
                if worker.pid == victim["pid"]:
                    self._schedule.kills.append((victim["name"], time.monotonic()))
                    worker.kill()

    async def _replace(self) -> None:
        """Replace a busy model's weights, and again while the new ones are likely to be loading."""
        model = self._rng.choice(self._schedule.models[:-1])
        for _ in range(self._rng.randint(2, 3)):
            self._put_next_version(model)
            await asyncio.sleep(self._rng.uniform(0.2, 1.5))

    def _put_next_version(self, model: str) -> None:
        replacements = self._schedule.replacements
        version = (sum(name == model for name, _ in replacements) + 1) % len(VERSIONS)
        put_in_place(self._folder, model, version)
        replacements.append((model, time.monotonic()))

    async def _exhaust_descriptors(self) -> None:
        """Open more idle connections than the server has descriptors, and then take even its reserve away."""
        self._schedule.shortages.append(time.monotonic())
        port = self._server.http.base_url.port
        flood = [await asyncio.open_connection("127.0.0.1", port) for _ in range(DESCRIPTORS + 100)]
        self._schedule.shortages.append(time.monotonic())
        process = psutil.Process(self._server.process.pid)
        process.rlimit(resource.RLIMIT_NOFILE, (3, DESCRIPTORS))
        # The clients' connections are open already, so only a load makes the server need a descriptor.
        self._put_next_version(self._rng.choice(self._schedule.models[:-1]))
        await asyncio.sleep(_SHORTAGE_SECONDS)
        process.rlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
        for _, writer in flood:
            writer.close()
