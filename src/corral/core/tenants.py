"""The tenant whose request a worker's thread is preparing, for the caches and queues that lie far below."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_current = ContextVar("tenant", default="")


def current() -> str:
    return _current.get()


@contextmanager
def working_for(tenant: str) -> Iterator[None]:
    token = _current.set(tenant)
    try:
        yield
    finally:
        _current.reset(token)
