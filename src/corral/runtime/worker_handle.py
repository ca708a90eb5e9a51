"""The parent's end of one worker process."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue

import psutil

from corral.config.load_spec import LoadSpec
from corral.core import errors
from corral.core.errors import WorkerError
from corral.core.events import Failed
from corral.core.model_info import Estimate, Forecast, ModelFacts
from corral.core.stats import EngineStats, ModelCounters
from corral.core.units import format_bytes
from corral.runtime import ipc, machine
from corral.runtime.ipc import (
    GetStats,
    GrantMemory,
    LoadFailed,
    LoadModel,
    Log,
    MemoryEstimate,
    Message,
    Unload,
    UseThreads,
)
from corral.runtime.model_scheduler import Reason
from corral.runtime.resolver import ResolvedModel

_EXIT_SECONDS = 30


class WorkerProcess:
    """Safe from any thread. Only `wait` blocks."""

    def __init__(self, hear: Callable[[Message], None], ended: Callable[[str], None]) -> None:
        """Both are called on the worker's reading thread. `ended` comes last, and is told how the process ended."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed when the process has ended)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "corral.runtime.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # The default, except under eventlet (in KoboldAI United), whose raw pipes may write only in part.
            bufsize=-1,
            # Huge pages for the pool and the weights; and no idle BLAS threads of NumPy's on the model's cores.
            env={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ, "OPENBLAS_NUM_THREADS": "1"},
            # Ctrl-C is for the parent to interpret.
            start_new_session=True,
        )
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        threading.Thread(target=self._write, name="corral-write", daemon=True).start()
        threading.Thread(target=self._read, args=[hear, ended], name="corral-read", daemon=True).start()

    def send(self, message: Message) -> None:
        self._outgoing.put(ipc.encode(message))

    def wait(self) -> int:
        """Gives the process a while to end by itself."""
        try:
            return self.process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def _write(self) -> None:
        assert self.process.stdin
        with suppress(OSError), self.process.stdin as pipe:  # The reading thread reports a dead worker.
            while data := self._outgoing.get():
                pipe.write(data)
                pipe.flush()

    def _read(self, hear: Callable[[Message], None], ended: Callable[[str], None]) -> None:
        assert self.process.stdout
        try:
            with self.process.stdout as pipe:
                for message in ipc.read(pipe):
                    if isinstance(message, Log):
                        logging.getLogger("corral").log(message.level, "%s", message.text)
                    else:
                        hear(message)
        finally:
            ended(self._bury())

    def _bury(self) -> str:
        self._outgoing.put(None)
        status = self.wait()
        machine.end_group(self.process.pid)
        with self._log as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 4096, 0))
            last_words = _last_words(log.read().decode(errors="replace"), status)
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"{how}{last_words}"


def _last_words(log: str, status: int) -> str:
    """The end of a Python traceback; after a signal, only a failed assertion is sure to be the cause."""
    lines = [line for line in log.strip().splitlines() if status > 0 or "GGML_ASSERT" in line]
    return f": {lines[-1]}" if lines else ""


# MERGED: Tells a worker that hangs from one that is slow.
# MERGED:
# MERGED: A worker speaks after each step. While it is silent, it is slow if it uses the processor or the disk, and hangs if it
# MERGED: uses neither. One that spins is known only by using far more of the processor than any step could.


CHECK_SECONDS = 0.5
_WORKING_CORES = 0.01
# A silence may use this many timeouts of processor time, for each thread and each gigabyte of the model.
_SPIN_TIMEOUTS = 20


class Watchdog:
    def __init__(self, pid: int, timeout_seconds: float, threads: int) -> None:
        self._pid = pid
        self._timeout_seconds = timeout_seconds
        self._threads = threads
        self.heard = False
        """Set for each message from the worker."""
        self._cpu_seconds = self._heard_cpu_seconds = self._working_cpu_seconds = 0.0
        self._disk_bytes = 0
        self._still_seconds = 0.0

    def fault(self, memory_bytes: int) -> str | None:
        """Call it every `CHECK_SECONDS` while the worker has work.

        Time is counted in calls, so that a machine that was suspended does not seem to hang.
        """
        disk_bytes = self._disk_bytes
        self._measure()
        if self.heard:
            self._heard_cpu_seconds = self._cpu_seconds
        computed = self._cpu_seconds - self._working_cpu_seconds > _WORKING_CORES * self._timeout_seconds
        if self.heard or computed or disk_bytes != self._disk_bytes:
            self._still_seconds, self._working_cpu_seconds = 0, self._cpu_seconds
        else:
            self._still_seconds += CHECK_SECONDS
        self.heard = False
        if self._still_seconds >= self._timeout_seconds:
            return f"it stood still for {self._still_seconds:.0f} s"
        spent = self._cpu_seconds - self._heard_cpu_seconds
        if spent > _SPIN_TIMEOUTS * self._timeout_seconds * (self._threads + memory_bytes / 1e9):
            return f"one step took {spent:.0f} s of processor time"
        return None

    def _measure(self) -> None:
        with suppress(psutil.Error, AttributeError, RuntimeError, ValueError):  # Not every system counts I/O.
            process = psutil.Process(self._pid)
            self._cpu_seconds = sum(process.cpu_times()[:2])
            counters = process.io_counters()
            self._disk_bytes = counters.read_bytes + counters.write_bytes


# MERGED: Asks a worker what a load would take, and ends it before it reads any weights.


@contextmanager
def forecasting(loading: LoadSpec, ceiling_bytes: int) -> Iterator[Future[Forecast]]:
    """The worker holds no place in the rota, so nothing is unloaded for it. Leaving ends it."""
    answer: Future[Forecast] = Future()
    answer.set_running_or_notify_cancel()  # Only the worker's reading thread settles it.

    def hear(message: Message) -> None:
        match message:
            case MemoryEstimate(_, forecast):
                answer.set_result(forecast)
            case LoadFailed(failure):
                answer.set_exception(errors.by_name(failure.error)(failure.message))

    def ended(how: str) -> None:
        if not answer.done():
            answer.set_exception(errors.WorkerError(f"The process that measured the model ended ({how})."))

    worker = WorkerProcess(hear, ended)
    try:
        worker.send(LoadModel(loading, ceiling_bytes))
        yield answer
    finally:
        worker.process.kill()


# MERGED: One model's stay in a worker process, from its start to its end.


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
