"""Describes a supervisor's models, for `Engine.status` and `corral ps`."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping

from corral.core.stats import ModelStatus, State
from corral.runtime import machine
from corral.runtime.dispatcher import Dispatcher
from corral.runtime.model_scheduler import LoadedModel, ModelScheduler
from corral.runtime.transport import RequestHandle
from corral.runtime.worker_handle import WorkerHandle


def describe(
    scheduler: ModelScheduler[RequestHandle],
    workers: Mapping[str, WorkerHandle],
    dispatcher: Dispatcher,
) -> Iterator[ModelStatus]:
    """Describe each model that has a worker, and then each that waits for one."""
    held = Counter({trial.load.model.key: len(trial.held) for trial in dispatcher.trials.values()})
    for key, loaded in scheduler.models.items():
        worker, state = workers[key], _state(loaded)
        names = [model.file.name for model in dispatcher.models_of(key)]
        name = worker.name if worker.name in names or not names else names[0]
        yield ModelStatus(
            name,
            state,
            waiting=len(scheduler.waiting.get(key, ())) + held[key],
            running=len(loaded.running),
            progress=worker.load_progress,
            memory_bytes=loaded.bytes,
            resident_bytes=machine.resident_bytes(worker.child.process.pid),
            threads=worker.threads or None,
            expires_at=_expires_at(loaded),
            pid=worker.child.process.pid,
            facts=worker.facts,
            pulse=worker.stats,
            other_names=tuple(other for other in names if other != name),
        )
    for key, handles in scheduler.waiting.items():
        if key not in scheduler.models:
            yield ModelStatus(
                next(iter(handles)).resolved.file.name, "queued", waiting=len(handles) + held[key]
            )


def _state(loaded: LoadedModel[RequestHandle]) -> State:
    match loaded.phase:
        case "ready":
            return "busy" if loaded.running else "idle"
        case "measured":
            return "queued"
        case "leaving":
            return "unloading"
    return "loading"


def _expires_at(loaded: LoadedModel[RequestHandle]) -> float | None:
    if loaded.keep_alive == math.inf or loaded.phase != "ready":
        return None
    idle_seconds = 0 if loaded.running else time.monotonic() - loaded.used
    return time.time() - idle_seconds + loaded.keep_alive
