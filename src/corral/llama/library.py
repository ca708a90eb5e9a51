"""Starts libllama and keeps its log, which is the only account of why a call failed and of what it allocated."""

import ctypes
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llama_cpp

# From ggml.h. The binding's own table of levels is out of date.
_LOG_DEBUG, _LOG_ERROR = 1, 4

_errors: deque[str] = deque(maxlen=8)
_transcripts: list[list[str]] = []
_unechoed: list[str] = []
"""The start of a line; empty unless the log is echoed."""


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def log(level: int, data: bytes, _: ctypes.c_void_p) -> None:
    if level == _LOG_DEBUG:
        return
    text = data.decode(errors="replace")
    if level == _LOG_ERROR:
        _errors.append(text.strip())
    for transcript in _transcripts:
        transcript.append(text)
    if _unechoed:
        *lines, _unechoed[0] = (_unechoed[0] + text).split("\n")
        for line in filter(None, lines):
            # As a warning, since Python shows nothing lower until logging is configured.
            logging.getLogger("corral").warning("llama.cpp: %s", line)


@cache
def start() -> None:
    llama_cpp.llama_log_set(log, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


@cache
def spread_over_numa_nodes() -> None:
    llama_cpp.llama_numa_init(llama_cpp.GGML_NUMA_STRATEGY_DISTRIBUTE)


def echo(on: bool) -> None:
    """Pass the log on to Python's."""
    _unechoed[:] = [""] * on


@contextmanager
def transcript() -> Iterator[list[str]]:
    """The pieces of text that are logged meanwhile."""
    pieces: list[str] = []
    _transcripts.append(pieces)
    try:
        yield pieces
    finally:
        _transcripts.pop()


def bind(name: str, result: Any, *arguments: Any) -> Any:
    """A function of ggml, which libllama links and the binding leaves out."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


def version() -> str:
    return str(llama_cpp.__version__)


def features() -> str:
    """The backends and instruction sets that it was compiled for."""
    return bytes(llama_cpp.llama_print_system_info()).decode()


def build() -> str:
    return f"{version()} {features().encode()!r}"


def take_error() -> str:
    """The first error logged since the last call; the later ones only repeat that something failed."""
    first = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return " ".join(first.split())
