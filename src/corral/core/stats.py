"""The state and counters of models, for `Engine.status`, `corral ps` and the metrics."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from corral.core.model_info import ModelFacts


class EngineStats(Struct, frozen=True, tag=True):
    """A snapshot of a worker's token counters, queue and KV cache."""

    prompt_tokens: int = 0
    """The prompt tokens computed since the model was loaded, including for running and cancelled requests."""
    reply_tokens: int = 0
    """The tokens generated since the model was loaded, including for running and cancelled requests."""
    waiting: int = 0
    """The requests that wait in the worker for room in the KV cache, including preempted ones."""
    active_tokens: int = 0
    """The cells of the KV cache that running requests hold."""
    cached_tokens: int = 0
    """The cells of the KV cache that only idle prefixes hold."""
    busy_seconds: float = 0
    """The time that the worker's steps have taken since the model was loaded."""


State = Literal["queued", "loading", "idle", "busy", "unloading"]


class ModelStatus(Struct, frozen=True):
    """The state of a model that is loaded or on its way to being loaded. `status` returns one for each."""

    name: str
    """The model's name."""
    state: State
    """What the model is doing. A `queued` model waits for memory, or to be started again after a crash."""
    waiting: int = 0
    """The number of requests that wait to be sent to the model's worker process."""
    running: int = 0
    """The number of requests that the model's worker process holds."""
    progress: float = 0.0
    """The fraction of the model's load that is done, from 0 to 1."""
    memory_bytes: int = 0
    """The estimate of the model's RAM that counts against the engine's `memory` setting."""
    threads: int | None = None
    """The compute threads that the model has now, which are fewer than in `facts` while it shares the cores."""
    expires_at: float | None = None
    """The Unix time at which the model is unloaded if no further request comes. It is None if none is set."""
    pid: int | None = None
    """The id of the model's worker process. It is None until that has started."""
    facts: ModelFacts | None = None
    """What `load` returns for the model. It is None until the model is loaded."""
    other_names: tuple[str, ...] = ()
    """The names of other models that share this worker process, since they have the same files and settings."""
    pulse: EngineStats = EngineStats()
    """The worker's most recent statistics. Only a server collects them, so they are zero in a plain `Engine`."""
    resident_bytes: int = 0
    """The RAM that the model's worker process uses now. It grows towards `memory_bytes` as the caches fill."""


@dataclass
class ModelCounters:
    """The totals of one model over all the worker processes that it has had."""

    loads: int = 0
    load_seconds: float = 0
    crashes: int = 0
    restarts: int = 0
    """The number of loads that followed a crash."""
    prompt_tokens: int = 0
    reply_tokens: int = 0
    has_crashed: bool = False
    """Whether a worker has crashed since the model's last load."""
    busy_seconds: float = 0

    def loaded(self, seconds: float) -> None:
        self.loads += 1
        self.load_seconds += seconds
        if self.has_crashed:
            self.restarts += 1
        self.has_crashed = False

    def crashed(self) -> None:
        self.crashes += 1
        self.has_crashed = True

    def advance(self, before: EngineStats, now: EngineStats) -> None:
        """Add the tokens that a worker computed between two snapshots.

        Preemption or a rewind lowers the worker's counts. Those tokens count again when they are recomputed.
        """
        self.prompt_tokens += max(now.prompt_tokens - before.prompt_tokens, 0)
        self.reply_tokens += max(now.reply_tokens - before.reply_tokens, 0)
        self.busy_seconds += now.busy_seconds - before.busy_seconds
