"""What an engine tells about a model that is loaded or on its way."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct

from corral.core.model_info import ModelFacts
from corral.core.stats import EngineStats
from corral.runtime.model_scheduler import LoadedModel, ModelScheduler
from corral.runtime.resident import WorkerHandle
from corral.runtime.resolver import Identity
from corral.runtime.transport import RequestHandle

State = Literal["queued", "loading", "idle", "busy", "unloading"]


class ModelStatus(Struct, frozen=True):
    name: str
    state: State
    """A queued model waits for room, or to be started again after a crash."""
    waiting: int = 0
    running: int = 0
    """Requests."""
    progress: float = 0.0
    """Of its load, from 0 to 1."""
    memory_bytes: int = 0
    """The estimate that counts against `memory`."""
    threads: int | None = None
    """Fewer than in `facts` while it shares the cores."""
    expires_at: float | None = None
    """When it is unloaded if no further request comes, as a Unix time."""
    pid: int | None = None
    facts: ModelFacts | None = None
    other_names: tuple[str, ...] = ()
    """Of the models that share its worker, since they have the same files and settings."""
    pulse: EngineStats = EngineStats()
    """As it was last taken. Only a server takes it."""


def survey(
    rota: ModelScheduler[RequestHandle], residents: Mapping[str, WorkerHandle], keys: Mapping[Identity, str]
) -> Iterator[ModelStatus]:
    for key, seat in rota.seats.items():
        resident, state = residents[key], _state(seat)
        names = [name for (name, _), own_key in keys.items() if own_key == key]
        name = resident.name if resident.name in names or not names else names[0]
        yield ModelStatus(
            name,
            state,
            waiting=len(rota.waiting.get(key, ())),
            running=len(seat.running),
            progress=resident.fraction,
            memory_bytes=seat.bytes,
            threads=resident.threads or None,
            expires_at=_expires_at(seat),
            pid=resident.worker.process.pid,
            facts=resident.facts,
            pulse=resident.pulse,
            other_names=tuple(other for other in names if other != name),
        )
    for key, tickets in rota.waiting.items():
        if key not in rota.seats:
            yield ModelStatus(next(iter(tickets)).target.file.name, "queued", waiting=len(tickets))


def _state(seat: LoadedModel[RequestHandle]) -> State:
    match seat.phase:
        case "ready":
            return "busy" if seat.running else "idle"
        case "measured":
            return "queued"
        case "leaving":
            return "unloading"
    return "loading"


def _expires_at(seat: LoadedModel[RequestHandle]) -> float | None:
    if seat.keep_alive == math.inf or seat.phase != "ready":
        return None
    idle_seconds = 0 if seat.running else time.monotonic() - seat.used
    return time.time() - idle_seconds + seat.keep_alive
