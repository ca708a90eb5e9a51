"""One model's stay in a worker process, from its start to its end."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from corral.core.errors import WorkerError
from corral.core.events import Failed
from corral.core.model_info import Estimate, ModelFacts
from corral.core.sizes import format_bytes
from corral.core.stats import EngineStats
from corral.runtime.ipc import GetStats, GrantMemory, LoadModel, Message, Unload, UseThreads
from corral.runtime.model_scheduler import Reason
from corral.runtime.resolver import ResolvedModel
from corral.runtime.vitals import ModelCounters
from corral.runtime.watchdog import Watchdog
from corral.runtime.worker_handle import WorkerProcess

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 2
_REASONS: dict[Reason, str] = {
    "evicted": " to make room",
    "expired": ": its keep_alive is over",
    "dismissed": "",
}


class WorkerHandle:
    def __init__(
        self,
        target: ResolvedModel,
        vitals: ModelCounters,
        hear: Callable[["WorkerHandle", Message], None],
        ended: Callable[["WorkerHandle", str], None],
    ) -> None:
        self.target, self.key, self.name = target, target.model.key, target.file.name
        self.facts: ModelFacts | None = None
        self.pulse = EngineStats()
        self._vitals = vitals
        self._probed: Future[None] | None = None
        self.threads = 0
        self.fraction = 0.0
        self.load_seconds = 0.0
        """Without the wait for room."""
        self.refusal: Failed | None = None
        """Why the worker would not load the model."""
        self.stopped = False
        self._hang: str | None = None
        self.gone = _shared_future()
        self.watchdog: Watchdog
        self._logged_at = self._timed_from = time.monotonic()
        self.worker = WorkerProcess(partial(hear, self), partial(ended, self))

    def begin(self, ceiling_bytes: int, hang_seconds: float, cores: int) -> None:
        threads = self.target.loading.settings.threads or cores
        self.watchdog = Watchdog(self.worker.process.pid, hang_seconds, threads)
        self.worker.send(LoadModel(self.target.loading, ceiling_bytes))
        log.info("Loading %s.", self.name)
        for warning in self.target.warnings:
            log.warning("%s", warning)

    def measured(self) -> None:
        self.load_seconds = time.monotonic() - self._timed_from

    def unpageable_bytes(self, memory: Estimate) -> int:
        """What must be in RAM or in swap, since no file holds it."""
        settings = self.target.loading.settings
        return memory.cache + (memory.weights if settings.mmap is False or settings.mlock else 0)

    def proceed(self, free_bytes: int) -> None:
        self._timed_from = time.monotonic()
        self.worker.send(GrantMemory(free_bytes))

    def progressed(self, fraction: float) -> None:
        self.fraction = fraction
        if 0 < fraction < 1 and time.monotonic() - self._logged_at > _SECONDS_BETWEEN_LINES:
            self._logged_at = time.monotonic()
            log.info("Loading %s: %.0f%%", self.name, 100 * fraction)

    def loaded(self, facts: ModelFacts) -> None:
        self.facts, self.threads, self.fraction = facts, facts.threads, 1.0
        self.load_seconds += time.monotonic() - self._timed_from
        self._vitals.loaded(self.load_seconds)
        memory, prefixes = facts.memory.total - facts.memory.prefixes, facts.memory.prefixes
        later = f", and up to {format_bytes(prefixes)} for cached prefixes" if prefixes else ""
        gpu = f", {facts.gpu_layers} layers on the GPU" if facts.gpu_layers else ""
        window = f"context {facts.context}, pool {facts.kv_tokens} tokens, " if facts.context else ""
        log.info(
            "%s",
            f"Loaded {self.name}: {facts.kind} model, {window}"
            f"{facts.threads} threads{gpu}, about {format_bytes(memory)}{later}.",
        )

    def use_threads(self, threads: int) -> None:
        if self.facts and (threads := min(threads, self.facts.threads)) != self.threads:
            self.threads = threads
            self.worker.send(UseThreads(threads))

    def probe(self) -> Future[None]:
        """Done when `pulse` is fresh, which is never if the worker ends first."""
        if not self._probed or self._probed.done():
            self._probed = _shared_future()
            self.worker.send(GetStats())
        return self._probed

    def pulsed(self, pulse: EngineStats) -> None:
        assert self._probed
        self._vitals.advance(self.pulse, pulse)
        self.pulse = pulse
        self._probed.set_result(None)

    def stop(self, reason: Reason | None = None) -> None:
        """One that has loaded saves its cache first."""
        if reason:
            log.info("Unloading %s%s.", self.name, _REASONS[reason])
        self.stopped = True
        if self.facts:
            self.worker.send(Unload())
        else:
            self.worker.process.kill()

    def watch(self, memory_bytes: int) -> None:
        self._hang = self._hang or self.watchdog.fault(memory_bytes)
        if self._hang:
            self.worker.process.kill()

    @property
    def crashed(self) -> bool:
        """Once it has ended."""
        return not (self.stopped or self.refusal)

    def ended(self, how: str) -> Failed:
        """What its requests are told."""
        if self.refusal:
            log.info("%s was not loaded: %s", self.name, self.refusal.message)
            return self.refusal
        if self.stopped:
            return Failed.of(WorkerError(f"{self.name} was unloaded before the reply was complete."))
        fate = f"hung ({self._hang}; see hang_timeout) and was ended" if self._hang else f"ended ({how})"
        message = f"The process that ran {self.name} {fate}. A new request starts it again."
        log.warning("%s", message)
        self._vitals.crashed()
        return Failed.of(WorkerError(message))


def _shared_future() -> Future[None]:
    """One who stops waiting for it cannot cancel it for all."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
