"""Initializes libllama and collects its log.

The log is libllama's only account of why a call failed and of how much memory it allocated.
"""

import ctypes
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llama_cpp

# Log levels from ggml.h. The binding's own table of levels is out of date.
_LOG_DEBUG, _LOG_ERROR = 1, 4

_errors: deque[str] = deque(maxlen=8)
_captures: list[list[str]] = []
_echo_buffer: str | None = None
"""The unfinished line that is yet to be echoed, or None if the log is not echoed."""


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def log_callback(level: int, data: bytes, _: ctypes.c_void_p) -> None:
    """Receive a piece of libllama's or mtmd's log. A piece need not be a whole line."""
    global _echo_buffer
    if level == _LOG_DEBUG:
        return
    text = data.decode(errors="replace")
    if level == _LOG_ERROR:
        _errors.append(text.strip())
    for capture in _captures:
        capture.append(text)
    if _echo_buffer is not None:
        *lines, _echo_buffer = (_echo_buffer + text).split("\n")
        for line in filter(None, lines):
            # The level is warning, since Python shows nothing lower until logging is configured.
            logging.getLogger("corral").warning("llama.cpp: %s", line)


@cache
def start() -> None:
    """Initialize libllama, once for the process."""
    llama_cpp.llama_log_set(log_callback, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


@cache
def spread_over_numa_nodes() -> None:
    llama_cpp.llama_numa_init(llama_cpp.GGML_NUMA_STRATEGY_DISTRIBUTE)


def echo_log(on: bool) -> None:
    """Turn on or off the forwarding of libllama's log to Python's `logging`."""
    global _echo_buffer
    _echo_buffer = "" if on else None


@contextmanager
def capture_log() -> Iterator[list[str]]:
    """Collect the pieces of text that libllama logs inside the `with` block."""
    pieces: list[str] = []
    _captures.append(pieces)
    try:
        yield pieces
    finally:
        _captures.pop()


def bind(name: str, result: Any, *arguments: Any) -> Any:
    """Return a ggml function that libllama links and the binding leaves out, given its C types."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


def version() -> str:
    """Return the version of llama-cpp-python, which fixes that of llama.cpp."""
    return str(llama_cpp.__version__)


def features() -> str:
    """Return the backends and instruction sets that llama.cpp was compiled for."""
    return bytes(llama_cpp.llama_print_system_info()).decode()


def build_id() -> str:
    """Identify this build of llama.cpp. The text is part of the disk cache's key, so its form must not change."""
    return f"{version()} {features().encode()!r}"


def take_error() -> str:
    """Return the first error logged since the last call, and forget them all.

    The later errors only repeat that something failed.
    """
    first = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return " ".join(first.split())
