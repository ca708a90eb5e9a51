"""The channel to one backend. If that is lost the worker ends, and the next request starts both again."""

import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import grpc

from corral.backends.external.process import BackendProcess, HangDetector
from corral.backends.external.protocol import MESSAGE_BYTES, messages, services
from corral.config.backends import TOKEN_VARIABLE
from corral.config.model import Settings
from corral.core.errors import CorralError, InvalidRequestError, ModelError, WorkerError

_ATTEMPTS, _SECONDS_BETWEEN = 20, 2.0
_TIMEOUT_SECONDS = 600
# The worker reports this often while it waits, or it would seem to hang.
_REPORT_SECONDS = 0.25
_CHANNEL = {
    "grpc.max_send_message_length": MESSAGE_BYTES,
    "grpc.max_receive_message_length": MESSAGE_BYTES,
    "grpc.enable_http_proxy": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 100,
    # Never, since a closed connection is how a restart is noticed.
    "grpc.client_idle_timeout_ms": 2**31 - 1,
}


class Connection:
    def __init__(self, name: str, target: str, settings: Settings) -> None:
        self.name, self._settings = name, settings
        is_program = os.path.exists(target)  # noqa: PTH110 (never raises)
        self.program = BackendProcess(name, Path(target), echo=settings.debug) if is_program else None
        self.silence = HangDetector(self.program)
        self._address = self.program.address if self.program else target
        self._channel = grpc.insecure_channel(self._address, list(_CHANNEL.items()))
        self._stub = services.BackendStub(self._channel)
        token = os.environ.get(TOKEN_VARIABLE)
        self._metadata = [("authorization", f"Bearer {token}")] if token else []
        self._ending = threading.Lock()
        self._folders: set[str] = set()

    def call(self, method: str, message: Any, **options: Any) -> Any:
        """A future, or for PredictStream an iterator. Both can be cancelled."""
        rpc = getattr(self._stub, method)
        return (rpc if method == "PredictStream" else rpc.future)(message, metadata=self._metadata, **options)

    @contextmanager
    def shared_folder(self) -> Iterator[Path]:
        """For one request's audio. It is removed even if the worker ends before the request does."""
        with tempfile.TemporaryDirectory(prefix="corral-") as folder:
            self._folders.add(folder)
            try:
                yield Path(folder)
            finally:
                self._folders.remove(folder)

    def load(self, options: Any, waiting: Callable[[], None]) -> None:
        def loading() -> None:
            self.waited(_REPORT_SECONDS)
            waiting()

        self._await_health(waiting)
        try:
            result = self._outcome(self.call("LoadModel", options), loading)
        except grpc.RpcError as error:
            self._check_program(patience_seconds=1)
            result = messages.Result(message=error.details())
        if not result.success:
            cause = _one_line(result.message)
            raise ModelError(f"The backend {self.name} could not load {options.Model}: {cause}")
        self.silence.end()
        self._channel.subscribe(self._watch)

    def _await_health(self, waiting: Callable[[], None]) -> None:
        """An attempt waits for the port to open, so a quick backend is not kept waiting."""
        attempts = self._settings.grpc_attempts or _ATTEMPTS
        seconds = self._settings.grpc_attempts_sleep_time or _SECONDS_BETWEEN
        for _ in range(attempts):
            next_at = time.monotonic() + seconds
            call = self.call("Health", messages.HealthMessage(), timeout=seconds, wait_for_ready=True)
            try:
                if (said := self._outcome(call, waiting).message) == b"OK":
                    return
                cause = f"it says {said[:80].decode(errors='replace')!r}"
            except grpc.RpcError as error:
                silent = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
                cause = "it does not answer" if silent else _one_line(error.details())
            while (left := next_at - time.monotonic()) > 0:
                time.sleep(min(left, _REPORT_SECONDS))
                waiting()
        raise ModelError(
            f"The backend {self.name} at {self._address} is not ready after {attempts} attempts, {seconds:g} s "
            f"apart ({cause}). Check it, or raise grpc_attempts."
        )

    def _outcome(self, call: Any, waiting: Callable[[], None]) -> Any:
        while True:
            try:
                return call.result(_REPORT_SECONDS)
            except grpc.FutureTimeoutError:
                self._check_program()
                waiting()

    def _check_program(self, patience_seconds: float = 0) -> None:
        if self.program and (fate := self.program.fate(patience_seconds)):
            raise ModelError(f"The backend {self.name} ended as it started ({fate}). Set debug for its log.")

    def waited(self, seconds: float) -> None:
        """For an answer that did not come."""
        limit = self._settings.grpc_timeout or _TIMEOUT_SECONDS
        if self.silence.add(seconds) >= limit:
            self._end_worker(f"gave no answer for {limit:g} s; if it is only slow, raise grpc_timeout")

    def failure(self, error: Any, method: str) -> CorralError:
        """For a call that failed after the load."""
        code, cause = error.code(), _one_line(error.details())
        if code != grpc.StatusCode.CANCELLED:
            self.silence.end()
        if code == grpc.StatusCode.UNAVAILABLE:
            self._end_worker()
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return InvalidRequestError(f"The backend {self.name} has no {method} call. Choose another model.")
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "message larger than max" in cause:
            return InvalidRequestError(
                f"The request or its reply is too large for the backend {self.name} ({cause}). Send less at once."
            )
        kind = InvalidRequestError if code == grpc.StatusCode.INVALID_ARGUMENT else WorkerError
        return kind(f"The backend {self.name} failed in {method}: {cause}")

    def _watch(self, state: Any) -> None:
        """A server that comes back has lost its model, so it is not enough to connect again."""
        if state != grpc.ChannelConnectivity.READY and not self._ending.locked():
            self._end_worker()

    def _end_worker(self, what: str = "") -> NoReturn:
        """The last line that a worker prints is what its requests are told."""
        self._ending.acquire()
        if not what:
            fate = self.program and self.program.fate(patience_seconds=1)
            what = f"died, {fate}" if fate else f"at {self._address} closed the connection"
        print(f"the backend {self.name} {what}", file=sys.stderr, flush=True)
        self._clear_up()
        os._exit(1)

    def close(self) -> None:
        self._ending.acquire()
        self._clear_up()

    def _clear_up(self) -> None:
        if self.program:
            self.program.stop()
        for folder in self._folders.copy():
            shutil.rmtree(folder, ignore_errors=True)


def _one_line(text: str | None) -> str:
    return " ".join((text or "it gave no reason").split())[:400]


# MERGED: One request's calls, which are made one after the other and can be cancelled from another thread.


class UnstreamedError(Exception):
    """The backend has no PredictStream."""


class Calls:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._current: Any = None
        self._cancelled = False

    def unary(self, method: str, message: Any) -> Any:
        try:
            reply = self._start(method, message).result()
        except grpc.FutureCancelledError:
            raise CancelledError from None
        except grpc.RpcError as error:
            raise self._connection.failure(error, method) from None
        self._connection.silence.end()
        return reply

    def stream(self, message: Any) -> Generator[Any]:
        """Closing it cancels the call."""
        call = self._start("PredictStream", message)
        has_begun = False
        try:
            for reply in call:
                has_begun = True
                self._connection.silence.end()
                yield reply
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED and not has_begun:
                raise UnstreamedError from None
            raise self._connection.failure(error, "PredictStream") from None
        finally:
            call.cancel()

    def _start(self, method: str, message: Any) -> Any:
        if not self._cancelled:
            self._current = self._connection.call(method, message)
        if self._cancelled:  # Again, since it may have come meanwhile.
            self.cancel()
            raise CancelledError
        return self._current

    def cancel(self) -> None:
        self._cancelled = True
        if self._current:
            self._current.cancel()
