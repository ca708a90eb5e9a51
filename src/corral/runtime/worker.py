"""The parent's end of one worker process."""

import itertools
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue

import msgspec

from corral.catalog import ModelFile
from corral.core import errors
from corral.core.errors import InvalidRequestError, WorkerError
from corral.core.events import Done, Event, Failed
from corral.core.facts import ModelFacts
from corral.core.loading import Loading
from corral.core.requests import Request
from corral.runtime import messages
from corral.runtime.messages import Cancel, Events, Load, Loaded, Log, Message, Submit, Unload

Deliver = Callable[[list[Event]], object]
"""Called on the worker's reading thread, so it must not block."""

_EXIT_SECONDS = 30


class Worker:
    """Safe from any thread. Only `load` and `close` block. Every request ends in `Done` or `Failed`."""

    def __init__(self, file: ModelFile, loading: Loading) -> None:
        self.file = file
        self.facts: ModelFacts
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed when the process has ended)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "corral.runtime.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # Huge pages for the pool and the weights; and no idle BLAS threads of NumPy's on the model's cores.
            env={"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ, "OPENBLAS_NUM_THREADS": "1"},
            # Ctrl-C is for the parent to interpret.
            start_new_session=True,
        )
        self._ids = itertools.count()
        self._requests: dict[int, Deliver] = {}
        self._failure: Failed | None = None
        self._closing = False
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        self._outgoing.put(messages.encode(Load(loading)))
        threading.Thread(target=self._write, name="corral-write", daemon=True).start()

    def load(self) -> None:
        """Wait until the model is ready. Call it once, before anything else but `close`."""
        assert self.process.stdout
        inbox = _without_logs(messages.read(self.process.stdout))
        try:
            first = next(inbox, None)
        except BaseException:
            self.process.kill()
            self._bury()
            raise
        outcome = first.outcome if isinstance(first, Loaded) else None
        if not isinstance(outcome, ModelFacts):
            death = self._bury()
            failure = outcome or death
            raise errors.by_name(failure.error)(failure.message)
        self.facts = outcome
        threading.Thread(target=self._read, args=[inbox], name="corral-read", daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._failure is None and self.process.poll() is None

    def submit(self, request: Request, deliver: Deliver) -> int:
        request_id = next(self._ids)
        try:
            data = messages.encode(Submit(request_id, messages.pack(request)))
        except UnicodeEncodeError:
            raise InvalidRequestError(
                "The text is not valid Unicode: it holds half a surrogate pair."
            ) from None
        except (msgspec.EncodeError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise InvalidRequestError(f"The request holds a value that cannot be sent: {error}") from None
        self._requests[request_id] = deliver
        self._outgoing.put(data)
        if self._failure:
            self._fail(request_id, self._failure)
        return request_id

    def cancel(self, request_id: int) -> None:
        """Harmless once the request is over. Takes no lock, since the garbage collector may call it."""
        if self._requests.pop(request_id, None):
            self._outgoing.put(messages.encode(Cancel(request_id)))

    def close(self) -> None:
        """Gives the worker a while to save its cache."""
        self._closing = True
        self._outgoing.put(messages.encode(Unload()) if hasattr(self, "facts") else None)
        self._outgoing.put(None)
        self._wait()

    def _wait(self) -> int:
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

    def _read(self, inbox: Iterator[Message]) -> None:
        for message in inbox:
            assert isinstance(message, Events)
            for request_id, events in message.by_request.items():
                over = isinstance(events[-1], Done | Failed)
                if deliver := (self._requests.pop if over else self._requests.get)(request_id, None):
                    deliver(events)
        failure = self._bury()
        for request_id in list(self._requests):
            self._fail(request_id, failure)

    def _fail(self, request_id: int, failure: Failed) -> None:
        if deliver := self._requests.pop(request_id, None):
            deliver([failure])

    def _bury(self) -> Failed:
        """Collect the ended process, and say why it ended."""
        self._outgoing.put(None)
        status = self._wait()
        assert self.process.stdout
        self.process.stdout.close()
        with self._log as log:
            log.seek(max(log.seek(0, os.SEEK_END) - 4096, 0))
            last_words = _last_words(log.read().decode(errors="replace"), status)
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        if self._closing:
            message = f"{self.file.name} was unloaded before the reply was complete."
        else:
            message = f"The process that ran {self.file.name} ended ({how}{last_words}). A new request starts it again."
        self._failure = Failed.of(WorkerError(message))
        return self._failure


def _without_logs(inbox: Iterator[Message]) -> Iterator[Message]:
    for message in inbox:
        if isinstance(message, Log):
            logging.getLogger("corral").log(message.level, "%s", message.text)
        else:
            yield message


def _last_words(log: str, status: int) -> str:
    """The end of a Python traceback; after a signal, only a failed assertion is sure to be the cause."""
    lines = [line for line in log.strip().splitlines() if status > 0 or "GGML_ASSERT" in line]
    return f": {lines[-1]}" if lines else ""
