"""The parent's end of one worker process."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from corral.runtime import ipc, machine
from corral.runtime.ipc import Log, Message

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
