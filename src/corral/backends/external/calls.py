"""One request's calls, which are made one after the other and can be cancelled from another thread."""

from collections.abc import Generator
from concurrent.futures import CancelledError
from typing import Any

import grpc

from corral.backends.external.client import Connection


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
