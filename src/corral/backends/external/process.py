"""A backend's program, which lives as long as the worker that started it."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from corral.core.errors import ModelError

log = logging.getLogger(__name__)

_EXIT_SECONDS = 5
# The limit is for the worker's own NumPy.
_OURS_ALONE = ("OPENBLAS_NUM_THREADS", "CORRAL_API_KEY", "LOCALAI_API_KEY")


class BackendProcess:
    def __init__(self, name: str, path: Path, *, echo: bool) -> None:
        """`echo`: pass on what it prints."""
        self.address = f"127.0.0.1:{_free_port()}"
        self._name, self._echo, self._last_line = name, echo, ""
        try:
            self._process = subprocess.Popen(
                [*_command(path), "--addr", self.address],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={key: value for key, value in os.environ.items() if key not in _OURS_ALONE},
            )
        except OSError as error:
            raise ModelError(
                f"The backend {name} cannot be started from {path} ({error.strerror}). Name an executable file."
            ) from error
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self._process.stdout
        for data in self._process.stdout:
            if line := data.decode(errors="replace").strip():
                self._last_line = line
                if self._echo:
                    log.warning("%s: %s", self._name, line)

    def fate(self, patience_seconds: float = 0) -> str | None:
        """How it ended, if it has."""
        try:
            status = self._process.wait(patience_seconds)
        except subprocess.TimeoutExpired:
            return None
        self._reader.join(1)
        if status < 0:
            return signal.strsignal(-status)
        return f"exit status {status}" + (f": {self._last_line:.300}" if self._last_line else "")

    @property
    def held_bytes(self) -> int:
        with suppress(psutil.Error):
            return sum(process.memory_info().rss for process in _started())
        return 0

    @property
    def cpu_seconds(self) -> float:
        """With those of the processes that have ended and were waited for."""
        with suppress(psutil.Error):
            return sum(sum(process.cpu_times()[:4]) for process in _started())
        return 0

    def stop(self) -> None:
        """Also what it started, since a run.sh does not pass a signal on."""
        processes = _started()
        for process in processes:
            with suppress(psutil.Error):
                process.terminate()
        for process in psutil.wait_procs(processes, _EXIT_SECONDS)[1]:
            with suppress(psutil.Error):
                process.kill()


def _started() -> list[psutil.Process]:
    """A worker starts nothing else."""
    return psutil.Process().children(recursive=True)


def _command(path: Path) -> list[str]:
    if path.is_dir():
        return [str(path / "run.sh")]
    return (
        [sys.executable, str(path)] if path.suffix == ".py" and not os.access(path, os.X_OK) else [str(path)]
    )


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port: int = server.getsockname()[1]
        return port


# MERGED: Tells a backend that hangs from one that is slow. Either says nothing, but a slow program of ours computes.


_LOOK_SECONDS = 1
_WORKING_CORES = 0.05


class HangDetector:
    """Only time that was spent waiting counts, and it adds up over calls whose clients gave up."""

    def __init__(self, program: BackendProcess | None) -> None:
        self._program = program
        self._seconds = self._unseen_seconds = self._cpu_seconds = 0.0

    def end(self) -> None:
        self._seconds = self._unseen_seconds = 0

    def add(self, seconds: float) -> float:
        """Gives how long it has lasted."""
        self._unseen_seconds += seconds
        if self._unseen_seconds >= _LOOK_SECONDS:
            self._seconds = 0 if self._has_computed() else self._seconds + self._unseen_seconds
            self._unseen_seconds = 0
        return self._seconds

    def _has_computed(self) -> bool:
        before, self._cpu_seconds = self._cpu_seconds, self._program.cpu_seconds if self._program else 0
        return self._cpu_seconds - before > _WORKING_CORES * _LOOK_SECONDS
