"""The gRPC client of an external backend.

If the connection is lost or the backend hangs, the worker exits, and the next request starts both again.
"""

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

from corral.backends.external.process import BackendProcess
from corral.backends.external.protocol import MESSAGE_BYTES, messages, services
from corral.config.backends import TOKEN_VARIABLE
from corral.config.model import Settings
from corral.core.errors import CorralError, InvalidRequestError, ModelError, WorkerError
from corral.core.hang_detector import HangDetector, ResourceUsage

# These are the defaults of grpc_attempts, grpc_attempts_sleep_time and grpc_timeout.
_ATTEMPTS, _ATTEMPT_SECONDS, _TIMEOUT_SECONDS = 20, 2.0, 600
# The worker reports this often while it waits for a load, or its parent would think that it hangs.
_REPORT_SECONDS = 0.25
# A silent program that uses more of a core than this, between two samples, is slow and does not hang.
_WORKING_CORES, _SAMPLE_SECONDS = 0.05, 1
_CHANNEL_OPTIONS = {
    "grpc.max_send_message_length": MESSAGE_BYTES,
    "grpc.max_receive_message_length": MESSAGE_BYTES,
    "grpc.enable_http_proxy": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 100,
    # Never go idle, since a closed connection is how a backend's restart is noticed.
    "grpc.client_idle_timeout_ms": 2**31 - 1,
}


class StreamingUnsupportedError(Exception):
    """The backend does not implement `PredictStream`."""


class Connection:
    """The channel to one backend, which all requests share.

    If `target` is a path, the backend's program is started here. Otherwise it is the `host:port` of a running one.
    """

    def __init__(self, name: str, target: str, settings: Settings) -> None:
        self.name, self._settings = name, settings
        is_program = os.path.exists(target)  # noqa: PTH110 (never raises)
        self.program = BackendProcess(name, Path(target), echo=settings.debug) if is_program else None
        self.hang_detector = HangDetector(
            self._program_usage,
            working_cores=_WORKING_CORES,
            span_seconds=_SAMPLE_SECONDS,
            sample_seconds=_SAMPLE_SECONDS,
        )
        self._address = self.program.address if self.program else target
        self._channel = grpc.insecure_channel(self._address, list(_CHANNEL_OPTIONS.items()))
        self._stub = services.BackendStub(self._channel)
        token = os.environ.get(TOKEN_VARIABLE)
        self._metadata = [("authorization", f"Bearer {token}")] if token else []
        self._ending = threading.Lock()
        """The first thread to end the connection takes this lock, and never releases it."""
        self._folders: set[str] = set()

    def call(self, method: str, message: Any, **options: Any) -> Any:
        """Start an RPC. Return a future, or for `PredictStream` an iterator; both can be cancelled."""
        rpc = getattr(self._stub, method)
        return (rpc if method == "PredictStream" else rpc.future)(message, metadata=self._metadata, **options)

    @contextmanager
    def shared_folder(self) -> Iterator[Path]:
        """Make a temporary folder for one request's audio. It is removed even if the worker ends first."""
        with tempfile.TemporaryDirectory(prefix="corral-") as folder:
            self._folders.add(folder)
            try:
                yield Path(folder)
            finally:
                self._folders.remove(folder)

    def load(self, options: Any, on_wait: Callable[[], None]) -> None:
        """Wait until the backend is healthy, and have it load the model. `on_wait` is called often meanwhile."""

        def on_load_wait() -> None:
            self.add_wait(_REPORT_SECONDS)
            on_wait()

        self._await_health(on_wait)
        try:
            result = self._await_result(self.call("LoadModel", options), on_load_wait)
        except grpc.RpcError as error:
            self._check_program(wait_seconds=1)
            result = messages.Result(message=error.details())
        if not result.success:
            cause = _one_line(result.message)
            raise ModelError(f"The backend {self.name} could not load {options.Model}: {cause}")
        self.hang_detector.answered()
        self._channel.subscribe(self._on_connectivity_change)

    def _await_health(self, on_wait: Callable[[], None]) -> None:
        """Poll `Health` until it says OK. Each attempt waits for the port to open, so a quick start is seen at once."""
        attempts = self._settings.grpc_attempts or _ATTEMPTS
        seconds = self._settings.grpc_attempts_sleep_time or _ATTEMPT_SECONDS
        for _ in range(attempts):
            next_at = time.monotonic() + seconds
            call = self.call("Health", messages.HealthMessage(), timeout=seconds, wait_for_ready=True)
            try:
                if (answer := self._await_result(call, on_wait).message) == b"OK":
                    return
                cause = f"it says {answer[:80].decode(errors='replace')!r}"
            except grpc.RpcError as error:
                silent = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
                cause = "it does not answer" if silent else _one_line(error.details())
            while (left := next_at - time.monotonic()) > 0:
                time.sleep(min(left, _REPORT_SECONDS))
                on_wait()
        raise ModelError(
            f"The backend {self.name} at {self._address} is not ready after {attempts} attempts, {seconds:g} s "
            f"apart ({cause}). Check it, or raise grpc_attempts."
        )

    def _await_result(self, call: Any, on_wait: Callable[[], None]) -> Any:
        """Wait for a call of the load, and fail as soon as the program ends."""
        while True:
            try:
                return call.result(_REPORT_SECONDS)
            except grpc.FutureTimeoutError:
                self._check_program()
                on_wait()

    def _check_program(self, wait_seconds: float = 0) -> None:
        """Raise `ModelError` if the program has ended during the load."""
        if self.program and (reason := self.program.exit_reason(wait_seconds)):
            raise ModelError(
                f"The backend {self.name} ended as it started ({reason}). Set debug for its log."
            )

    def _program_usage(self) -> ResourceUsage:
        """Measure the program's CPU time. A backend that is only an address cannot be seen to work."""
        return ResourceUsage(cpu_seconds=self.program.cpu_seconds if self.program else 0)

    def add_wait(self, seconds: float) -> None:
        """Count time spent waiting for an answer, and end the worker once the backend has hung for `grpc_timeout`.

        The time adds up over calls, even over those whose clients gave up.
        """
        limit = self._settings.grpc_timeout or _TIMEOUT_SECONDS
        if self.hang_detector.add_wait(seconds) >= limit:
            self._end_worker(f"gave no answer for {limit:g} s; if it is only slow, raise grpc_timeout")

    def translate_error(self, error: Any, method: str) -> CorralError:
        """Return Corral's error for an RPC that failed after the load. If the backend is gone, end the worker."""
        code, cause = error.code(), _one_line(error.details())
        if code != grpc.StatusCode.CANCELLED:
            self.hang_detector.answered()
        if code == grpc.StatusCode.UNAVAILABLE:
            self._end_worker()
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return InvalidRequestError(f"The backend {self.name} has no {method} call. Choose another model.")
        # gRPC has no code of its own for its size limit, and a backend may use this one for other things.
        if code == grpc.StatusCode.RESOURCE_EXHAUSTED and "message larger than max" in cause:
            return InvalidRequestError(
                f"The request or its reply is too large for the backend {self.name} ({cause}). Send less at once."
            )
        kind = InvalidRequestError if code == grpc.StatusCode.INVALID_ARGUMENT else WorkerError
        return kind(f"The backend {self.name} failed in {method}: {cause}")

    def _on_connectivity_change(self, state: Any) -> None:
        """End the worker if the channel drops. Reconnecting is no use, as a restarted backend has lost its model."""
        if state != grpc.ChannelConnectivity.READY and not self._ending.locked():
            self._end_worker()

    def _end_worker(self, problem: str = "") -> NoReturn:
        """Exit the worker process. Its last line on stderr becomes the error that its requests get."""
        self._ending.acquire()
        if not problem:
            reason = self.program.exit_reason(wait_seconds=1) if self.program else None
            problem = f"died, {reason}" if reason else f"at {self._address} closed the connection"
        print(f"the backend {self.name} {problem}", file=sys.stderr, flush=True)
        self._clean_up()
        os._exit(1)

    def close(self) -> None:
        """Stop the program, if it was started here, and remove the temporary folders."""
        self._ending.acquire()
        self._clean_up()

    def _clean_up(self) -> None:
        if self.program:
            self.program.stop()
        for folder in self._folders.copy():
            shutil.rmtree(folder, ignore_errors=True)


class RequestClient:
    """Makes the RPCs of one request, one after the other. Another thread may `cancel` them."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._current: Any = None
        self._cancelled = False

    def unary(self, method: str, message: Any) -> Any:
        """Make an RPC and wait for its reply."""
        try:
            reply = self._start(method, message).result()
        except grpc.FutureCancelledError:
            raise CancelledError from None
        except grpc.RpcError as error:
            raise self._connection.translate_error(error, method) from None
        self._connection.hang_detector.answered()
        return reply

    def stream(self, message: Any) -> Generator[Any]:
        """Yield the replies of `PredictStream`. Closing the generator cancels the call."""
        call = self._start("PredictStream", message)
        has_begun = False
        try:
            for reply in call:
                has_begun = True
                self._connection.hang_detector.answered()
                yield reply
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNIMPLEMENTED and not has_begun:
                raise StreamingUnsupportedError from None
            raise self._connection.translate_error(error, "PredictStream") from None
        finally:
            call.cancel()

    def _start(self, method: str, message: Any) -> Any:
        if not self._cancelled:
            self._current = self._connection.call(method, message)
        if self._cancelled:  # Check again, since the cancel may have come while the call started.
            self.cancel()
            raise CancelledError
        return self._current

    def cancel(self) -> None:
        """Cancel the RPC in progress, and make each later one raise `CancelledError`."""
        self._cancelled = True
        if self._current:
            self._current.cancel()


def _one_line(text: str | None) -> str:
    return " ".join((text or "it gave no reason").split())[:400]
