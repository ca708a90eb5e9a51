"""Starts and stops the program of an external backend."""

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
# A backend does not inherit these: the thread limit is for the worker's own NumPy, and the keys are secret.
_WITHHELD_VARIABLES = ("OPENBLAS_NUM_THREADS", "CORRAL_API_KEY", "LOCALAI_API_KEY")


class BackendProcess:
    """A backend's program, listening on a loopback port. It lives as long as the worker that started it."""

    def __init__(self, name: str, path: Path, *, echo: bool) -> None:
        """Start the program. With `echo`, each line that it prints is logged."""
        self.address = f"127.0.0.1:{_free_port()}"
        self._name, self._echo, self._last_line = name, echo, ""
        try:
            self._process = subprocess.Popen(
                [*_command(path), "--addr", self.address],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={key: value for key, value in os.environ.items() if key not in _WITHHELD_VARIABLES},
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

    def exit_reason(self, wait_seconds: float = 0) -> str | None:
        """Describe how the program ended, or return None if it is still running after `wait_seconds`."""
        try:
            status = self._process.wait(wait_seconds)
        except subprocess.TimeoutExpired:
            return None
        self._reader.join(1)
        if status < 0:
            return signal.strsignal(-status)
        return f"exit status {status}" + (f": {self._last_line:.300}" if self._last_line else "")

    @property
    def held_bytes(self) -> int:
        """The resident memory of the program and of all that it started."""
        with suppress(psutil.Error):
            return sum(process.memory_info().rss for process in _descendants())
        return 0

    @property
    def cpu_seconds(self) -> float:
        """The CPU time of the program and of all that it started, including the processes that it has reaped."""
        with suppress(psutil.Error):
            return sum(sum(process.cpu_times()[:4]) for process in _descendants())
        return 0

    def stop(self) -> None:
        """End the program and all that it started, since a run.sh does not pass a signal on."""
        processes = _descendants()
        for process in processes:
            with suppress(psutil.Error):
                process.terminate()
        for process in psutil.wait_procs(processes, _EXIT_SECONDS)[1]:
            with suppress(psutil.Error):
                process.kill()


def _descendants() -> list[psutil.Process]:
    """List the worker's descendants. They are all the backend's, since a worker starts nothing else."""
    return psutil.Process().children(recursive=True)


def _command(path: Path) -> list[str]:
    """Return the command for a folder with a run.sh, for a Python script, or for an executable."""
    if path.is_dir():
        return [str(path / "run.sh")]
    if path.suffix == ".py" and not os.access(path, os.X_OK):
        return [sys.executable, str(path)]
    return [str(path)]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port: int = server.getsockname()[1]
        return port
