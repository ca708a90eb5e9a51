"""The parent's side of one worker process: its pipes, the state of its model, and the watchdog for hangs.

A load has two phases. The worker gets `LoadModel` and answers with a `MemoryEstimate`. It reads the weights only
after `GrantMemory`, so that the supervisor can first unload other models to make room.
"""

import logging
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import IO

import psutil
from msgspec.structs import replace

from corral.core import errors, system
from corral.core.errors import WorkerError
from corral.core.events import Failed
from corral.core.hang_detector import HangDetector, ResourceUsage
from corral.core.model_info import Estimate, Forecast, ModelFacts, describe_layers, describe_memory
from corral.core.stats import EngineStats, ModelCounters
from corral.runtime import ipc
from corral.runtime.ipc import (
    Cancel,
    FilesChanged,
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
from corral.runtime.transport import RequestHandle

log = logging.getLogger(__name__)

CHECK_SECONDS = 0.5
"""How often the supervisor checks a busy worker for a hang."""

# A silent worker that uses more of a core than this is slow, and does not hang.
_WORKING_CORES = 0.01
# A silent worker may use this many timeouts of CPU time, for each thread and each gigabyte of the model.
_SPIN_TIMEOUTS = 20
_EXIT_SECONDS = 30
_STDERR_TAIL_BYTES = 4096
_PROGRESS_LOG_SECONDS = 2
_UNLOAD_REASONS: dict[Reason, str] = {
    "evicted": " to make room",
    "expired": ": its keep_alive is over",
    "dismissed": "",
}


class WorkerHandle:
    """The supervisor's record of one model in a worker process, from the start of the process to its end."""

    def __init__(
        self,
        resolved: ResolvedModel,
        counters: ModelCounters,
        on_message: Callable[["WorkerHandle", Message], None],
        on_exit: Callable[["WorkerHandle", str], None],
    ) -> None:
        """Start the process. The callbacks are those of `WorkerProcess`, with this handle as first argument."""
        self.resolved, self.key, self.name = resolved, resolved.model.key, resolved.file.name
        self.facts: ModelFacts | None = None
        """What the worker reported of its model, or None until that is loaded."""
        self.stats = EngineStats()
        """The engine's stats, as of the last `request_stats`."""
        self._counters = counters
        self._stats_arrived: Future[None] | None = None
        self.cancelled: dict[int, RequestHandle] = {}
        """The requests that the worker was told to cancel, until it answers with what they used."""
        self.threads = 0
        self.load_progress = 0.0
        """The progress of the load, from 0 to 1."""
        self.load_seconds = 0.0
        """How long the load took, without the wait for a memory grant."""
        self.refusal: Failed | None = None
        """Why the worker would not load the model."""
        self.files_changed = False
        """Whether the worker gave up its load, because a file was replaced during it."""
        self.read_other_files = False
        """Whether the files were replaced before the load, so that the model is not the one that `key` describes."""
        self.stopped = False
        """Whether the parent has asked the worker to end."""
        self._hang: str | None = None
        self.gone = _shared_future()
        """A future that the supervisor completes once the process has ended."""
        self.watchdog: Watchdog
        self._logged_at = self._load_resumed_at = time.monotonic()
        self.child = WorkerProcess(partial(on_message, self), partial(on_exit, self))

    def begin(self, load: LoadModel, hang_seconds: float, cores: int) -> None:
        """Start the watchdog, and ask the worker to estimate the model's memory."""
        threads = self.resolved.spec.settings.threads or cores
        self.watchdog = Watchdog(self.child.process.pid, hang_seconds, threads)
        self.child.send(load)
        log.info("Loading %s.", self.name)
        for warning in self.resolved.warnings:
            log.warning("%s", warning)

    def measured(self) -> None:
        """Pause the load's timer, since the estimate has arrived and the worker now waits for memory."""
        self.load_seconds = time.monotonic() - self._load_resumed_at

    def unpageable_bytes(self, memory: Estimate) -> int:
        """Return the part of an estimate that must be in RAM or in swap, since no file backs it."""
        settings = self.resolved.spec.settings
        return memory.cache + (memory.weights if settings.mmap is False or settings.mlock else 0)

    def grant_memory(self, free_bytes: int) -> None:
        """Grant the worker this much memory, so that it loads the weights."""
        self._load_resumed_at = time.monotonic()
        self.child.send(GrantMemory(free_bytes))

    def progressed(self, fraction: float) -> None:
        """Record the progress of the load, and log it every few seconds."""
        self.load_progress = fraction
        if 0 < fraction < 1 and time.monotonic() - self._logged_at > _PROGRESS_LOG_SECONDS:
            self._logged_at = time.monotonic()
            log.info("Loading %s: %.0f%%", self.name, 100 * fraction)

    def loaded(self, facts: ModelFacts) -> None:
        """Record and log that the model is loaded."""
        self.facts, self.threads, self.load_progress = facts, facts.threads, 1.0
        self.read_other_files = not self.resolved.files_are_unchanged()
        self.load_seconds += time.monotonic() - self._load_resumed_at
        self._counters.loaded(self.load_seconds)
        sizes = f"context {facts.context}, KV cache {facts.kv_tokens} tokens, " if facts.context else ""
        layers = f", {describe_layers(facts)}" if facts.gpu_memory else ""
        gpus = "".join(f" {gpu.id}: about {describe_memory(gpu)}." for gpu in facts.gpu_memory)
        log.info(
            "%s",
            f"Loaded {self.name}: {facts.kind} model, {sizes}{facts.threads} threads{layers}."
            f"{gpus} RAM: about {describe_memory(facts.memory)}.",
        )
        is_divided = facts.cpu_expert_layers or 0 < facts.gpu_layers < facts.layers
        if is_divided and not self.resolved.spec.settings.context:
            log.warning(
                "%s is not all on the GPU. A shorter --context would fit more of it, and be faster.",
                self.name,
            )

    def use_threads(self, threads: int) -> None:
        """Change the worker's number of threads, up to the number that the model was loaded with."""
        if self.facts and (threads := min(threads, self.facts.threads)) != self.threads:
            self.threads = threads
            self.child.send(UseThreads(threads))

    def cancel(self, handle: RequestHandle) -> None:
        """Have the worker end a request that it was sent."""
        self.cancelled[handle.id] = handle
        self.child.send(Cancel(handle.id))

    def request_stats(self) -> Future[None]:
        """Ask the worker for its stats. The future is done when they arrive, and never if the worker ends first."""
        if not self._stats_arrived or self._stats_arrived.done():
            self._stats_arrived = _shared_future()
            self.child.send(GetStats())
        return self._stats_arrived

    def record_stats(self, stats: EngineStats) -> None:
        """Record the stats that `request_stats` asked for."""
        assert self._stats_arrived
        self._counters.advance(self.stats, stats)
        self.stats = stats
        self._stats_arrived.set_result(None)

    def stop(self, reason: Reason | None = None) -> None:
        """End the worker. One whose model is loaded saves its KV cache first, and any other is killed."""
        if reason:
            log.info("Unloading %s%s.", self.name, _UNLOAD_REASONS[reason])
        self.stopped = True
        if self.facts:
            self.child.send(Unload())
        else:
            self.child.process.kill()

    def kill_if_hung(self, memory_bytes: int) -> None:
        """Kill the worker if it hangs. Call it every `CHECK_SECONDS` while the worker has work."""
        self._hang = self._hang or self.watchdog.check(memory_bytes)
        if self._hang:
            self.child.process.kill()

    @property
    def was_interrupted(self) -> bool:
        """Whether the load ended through no fault of the model, so that another try is likely to succeed."""
        return self.files_changed or (not self.facts and self.child.process.returncode == -signal.SIGTERM)

    @property
    def crashed(self) -> bool:
        """Whether the worker ended for no reason that is known. Ask only once it has ended."""
        return not (self.stopped or self.refusal or self.was_interrupted)

    def ended(self, how: str) -> Failed:
        """Log the end of the process, and return the failure that its unfinished requests get."""
        if self.refusal:
            log.info("%s was not loaded: %s", self.name, self.refusal.message)
            return self.refusal
        if self.stopped:
            return Failed.of(WorkerError(f"{self.name} was unloaded before the reply was complete."))
        if self.was_interrupted:
            cause = "its files changed" if self.files_changed else "its process got SIGTERM"
            log.info("The load of %s was given up, since %s.", self.name, cause)
            return Failed.of(WorkerError(f"{self.name} was not loaded, since {cause} each time. Try again."))
        outcome = f"hung ({self._hang}; see hang_timeout) and was ended" if self._hang else f"ended ({how})"
        message = f"The process that ran {self.name} {outcome}. A new request starts it again."
        log.warning("%s", message)
        self._counters.crashed()
        return Failed.of(WorkerError(message))


_Spawned = tuple["subprocess.Popen[bytes]", IO[bytes]]
"""A worker's process, and the file that gets its stderr."""

_started_ahead: list[_Spawned] = []


def start_worker_ahead() -> None:
    """Start the next load's process now, so that its imports overlap the caller's. If unused, it ends with this one."""
    _started_ahead.append(_spawn())


def _take_process() -> _Spawned:
    try:
        return _started_ahead.pop()
    except IndexError:
        return _spawn()


def _spawn() -> _Spawned:
    stderr = tempfile.TemporaryFile()  # noqa: SIM115 (closed when the process has ended)
    process = system.start_python(
        ["-P", "-m", "corral.runtime.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        # This is the default except under eventlet (in KoboldAI United), whose raw pipes may write in part.
        bufsize=-1,
        # Put the KV cache and the weights on huge pages, and keep idle BLAS threads off the model's cores.
        env={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ, "OPENBLAS_NUM_THREADS": "1"},
    )
    return process, stderr


class WorkerProcess:
    """A worker subprocess, with one thread that writes its messages and one that reads them.

    It is safe from any thread, and only `wait` blocks.
    """

    def __init__(self, on_message: Callable[[Message], None], on_exit: Callable[[str], None]) -> None:
        """Start the process. Both callbacks run on the reading thread.

        `on_message` gets each message other than a log line. `on_exit` is called last, with how the process ended.
        """
        self.process, self._stderr = _take_process()
        self._outgoing: SimpleQueue[Message | None] = SimpleQueue()
        try:
            threading.Thread(target=self._write, name="corral-write", daemon=True).start()
            threading.Thread(
                target=self._read, args=[on_message, on_exit], name="corral-read", daemon=True
            ).start()
        except RuntimeError:  # The system has no thread to spare.
            self.process.kill()
            self._reap()
            raise

    def send(self, message: Message) -> None:
        self._outgoing.put(message)

    def wait(self) -> int:
        """Wait for the process to end, kill it if that takes too long, and return its exit status."""
        try:
            return self.process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def _write(self) -> None:
        assert self.process.stdin
        with suppress(OSError), self.process.stdin as pipe:  # The reading thread reports a dead worker.
            for message in ipc.interleave(self._outgoing):
                ipc.write(pipe, message)

    def _read(self, on_message: Callable[[Message], None], on_exit: Callable[[str], None]) -> None:
        assert self.process.stdout
        try:
            with self.process.stdout as pipe:
                for message in ipc.read(pipe):
                    if isinstance(message, Log):
                        logging.getLogger("corral").log(message.level, "%s", message.text)
                    else:
                        on_message(message)
        except Exception as error:  # With a message lost, the worker's state is unknown.
            if not isinstance(error, OSError):
                log.exception("A worker's message could not be handled.")
            self.process.kill()
            self._reap()
            on_exit(f"its parent failed with {error!r}")
        else:
            on_exit(self._reap())

    def _reap(self) -> str:
        """Wait for the process, end whatever it started, and describe how it ended."""
        self._outgoing.put(None)
        status = self.wait()
        system.end_group(self.process.pid)
        with self._stderr as stderr:
            stderr.seek(max(stderr.seek(0, os.SEEK_END) - _STDERR_TAIL_BYTES, 0))
            cause = _cause_of_exit(stderr.read().decode(errors="replace"), status)
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"{how}{cause}"


class Watchdog:
    """Decides whether a worker hangs.

    A worker sends a message after each step. A silent worker hangs if it uses neither the CPU nor the disk for
    the timeout. One that spins is known only by using far more CPU time than any step could.
    """

    def __init__(self, pid: int, timeout_seconds: float, threads: int) -> None:
        self._pid = pid
        self._timeout_seconds = timeout_seconds
        self._threads = threads
        self.heard = False
        """Whether the worker has sent a message since the last check. The supervisor sets it."""
        self._usage = self._usage_when_heard = ResourceUsage()
        self._detector = HangDetector(
            self._measure,
            working_cores=_WORKING_CORES,
            span_seconds=timeout_seconds,
            sample_seconds=CHECK_SECONDS,
        )

    def check(self, memory_bytes: int) -> str | None:
        """Describe the hang, if there is one. Call it every `CHECK_SECONDS` while the worker has work.

        Time is counted in calls, so that a machine that was suspended does not seem to hang.
        """
        if self.heard:
            self.heard = False
            self._detector.restart()
            self._usage_when_heard = self._usage
            return None
        if (stalled_seconds := self._detector.add_wait(CHECK_SECONDS)) >= self._timeout_seconds:
            return f"it stood still for {stalled_seconds:.0f} s"
        step_seconds = self._usage.cpu_seconds - self._usage_when_heard.cpu_seconds
        if step_seconds > _SPIN_TIMEOUTS * self._timeout_seconds * (self._threads + memory_bytes / 1e9):
            return f"one step took {step_seconds:.0f} s of processor time"
        return None

    def _measure(self) -> ResourceUsage:
        """Update `_usage` and return it. A figure that cannot be read keeps its last value."""
        cpu_seconds, disk_bytes = self._usage
        # Not every system counts I/O.
        with suppress(psutil.Error, OSError, AttributeError, RuntimeError, ValueError):
            process = psutil.Process(self._pid)
            cpu_seconds = sum(process.cpu_times()[:2])
            disk_bytes = system.disk_bytes(process)
        self._usage = ResourceUsage(cpu_seconds, disk_bytes)
        return self._usage


@contextmanager
def estimating(resolved: ResolvedModel, load: LoadModel) -> Iterator[Future[Forecast]]:
    """Estimate a load in a temporary worker, which is killed on leaving the block and reads no weights.

    The model scheduler does not know of this worker, so no model is unloaded for it.
    """
    answer: Future[Forecast] = Future()
    answer.set_running_or_notify_cancel()  # Only the worker's reading thread settles it.

    def on_message(message: Message) -> None:
        match message:
            case MemoryEstimate(_, forecast):
                answer.set_result(forecast)
            case FilesChanged():
                answer.set_exception(
                    WorkerError("The model's files changed while it was measured. Try again.")
                )
            case LoadFailed(failure):
                answer.set_exception(errors.by_name(failure.error)(with_name(failure, resolved).message))

    def on_exit(how: str) -> None:
        if not answer.done():
            answer.set_exception(WorkerError(f"The process that measured the model ended ({how})."))

    worker = WorkerProcess(on_message, on_exit)
    try:
        worker.send(load)
        yield answer
    finally:
        worker.process.kill()


def with_name(refusal: Failed, resolved: ResolvedModel) -> Failed:
    """Begin a refusal with the name that the caller used. A worker serves many names, and knows only the path."""
    weights = resolved.spec.parts[0]
    for path in (weights, weights.parent):  # A checkpoint goes by its folder.
        if refusal.message.startswith(f"{path} "):
            return replace(refusal, message=resolved.asked_as[1] + refusal.message.removeprefix(str(path)))
    return refusal


def _cause_of_exit(stderr: str, status: int) -> str:
    """Return the line of a worker's stderr that says why it ended, after a colon, or else nothing.

    After an error exit or an abort that is the last line. Any other signal came with no message.
    """
    lines = stderr.strip().splitlines()
    return f": {lines[-1].strip()}" if lines and (status > 0 or status == -signal.SIGABRT) else ""


def _shared_future() -> Future[None]:
    """Make a future that cannot be cancelled, so that a waiter who gives up does not cancel it for the others."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future
