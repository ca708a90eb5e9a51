"""What a worker says of itself when it is asked."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from corral.core.model_info import ModelFacts


class EngineStats(Struct, frozen=True, tag=True):
    prompt_tokens: int = 0
    reply_tokens: int = 0
    """Computed since the model was loaded, also for requests that are running or were cancelled."""
    waiting: int = 0
    """Requests that have no room in the pool yet, or no longer."""
    active_tokens: int = 0
    """The pool's cells that running requests hold."""
    cached_tokens: int = 0
    """Those that only idle prefixes hold."""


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


# MERGED: What is counted of a model, over all the workers that it has had.


@dataclass
class ModelCounters:
    loads: int = 0
    load_seconds: float = 0
    crashes: int = 0
    restarts: int = 0
    """The loads that followed a crash."""
    prompt_tokens: int = 0
    reply_tokens: int = 0
    has_crashed: bool = False
    """Since its last load."""

    def loaded(self, seconds: float) -> None:
        self.loads += 1
        self.load_seconds += seconds
        self.restarts += self.has_crashed
        self.has_crashed = False

    def crashed(self) -> None:
        self.crashes += 1
        self.has_crashed = True

    def advance(self, before: EngineStats, now: EngineStats) -> None:
        """A pause or a rewind takes tokens back, and they count again when they are computed again."""
        self.prompt_tokens += max(now.prompt_tokens - before.prompt_tokens, 0)
        self.reply_tokens += max(now.reply_tokens - before.reply_tokens, 0)
