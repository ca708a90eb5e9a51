"""Lets the preparation of a request stop when its client has left, without passing a flag through every function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_cancelled: ContextVar[Callable[[], bool]] = ContextVar("is_cancelled", default=lambda: False)


class Cancelled(BaseException):
    """Nobody waits for this work any more. It is no `Exception`, so that no handler of errors takes it for one."""


@contextmanager
def cancelled_when(condition: Callable[[], bool]) -> Iterator[None]:
    """Make `check_cancelled` test this condition, on this thread and within the block."""
    token = _is_cancelled.set(condition)
    try:
        yield
    finally:
        _is_cancelled.reset(token)


def check_cancelled() -> None:
    """Raise `Cancelled` if the work in progress is no longer wanted. Long loops call this in each round."""
    if _is_cancelled.get()():
        raise Cancelled
