"""Initializes libllama, binds what the binding leaves out, and passes on what libllama has to say.

The log is libllama's only account of why a call failed, and its only warning that a model's output is degraded.
"""

import ctypes
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library

from corral.core import system
from corral.core.errors import ModelError

# Log levels from ggml.h. The binding's own table of levels is out of date.
_LOG_DEBUG, _LOG_WARNING, _LOG_ERROR = 1, 3, 4
# Of libllama's warnings, these say that replies will be worse. Most others come with every sound model.
_DEGRADED_OUTPUT = re.compile(
    "degraded|suboptimal|output is not valid|missing pre-tokenizer|reconvert|bad special token|out of vocab range",
    re.IGNORECASE,
)

_FAILED_ALLOCATION = re.compile(
    "(failed|unable) to allocate|out of memory|insufficient memory", re.IGNORECASE
)

log = logging.getLogger("corral")

_FOLDER = llama_cpp.llama_cpp._base_path
_LIBRARIES = [
    llama_cpp.llama_cpp._lib,
    *(load_shared_library(name, _FOLDER) for name in system.IMPORTED_LIBRARIES),
]

_errors: deque[str] = deque(maxlen=8)
_warned: set[str] = set()
_captures: list[list[str]] = []
_echo_buffer: str | None = None
"""The unfinished line that is yet to be echoed, or None if the log is not echoed."""


class AllocationError(Exception):
    """A device had less memory than libllama asked for, so a smaller plan may succeed."""

    def __init__(self, reason: str, *, in_ram: bool) -> None:
        super().__init__(reason)
        self.in_ram = in_ram


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def log_callback(level: int, data: bytes, _: ctypes.c_void_p) -> None:
    """Receive a piece of libllama's or mtmd's log. A piece need not be a whole line."""
    global _echo_buffer
    if level == _LOG_DEBUG:
        return
    text = data.decode(errors="replace")
    if level == _LOG_ERROR:
        _errors.append(text.strip())
    elif level == _LOG_WARNING and _DEGRADED_OUTPUT.search(text) and text not in _warned:
        _warned.add(text)
        log.warning("llama.cpp warns: %s", " ".join(text.partition(": ")[2].split()))
    for capture in _captures:
        capture.append(text)
    if _echo_buffer is not None:
        *lines, _echo_buffer = (_echo_buffer + text).split("\n")
        for line in filter(None, lines):
            # The level is warning, since Python shows nothing lower until logging is configured.
            log.warning("llama.cpp: %s", line)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)  # type: ignore[untyped-decorator]
def _on_abort(message: bytes) -> None:
    """Make a failed assertion the last line of stderr, where the parent looks for it, in place of a backtrace."""
    # A GPU's backend logs the driver's error, and then aborts with no more than "CUDA error".
    cause = f" ({take_error()})" if _errors else ""
    assertion = re.sub(r"^.*?([^/\\]+:\d+: )", r"\1", message.decode(errors="replace"))
    print(*assertion.split(), end=f"{cause}\n", file=sys.stderr, flush=True)


@cache
def start() -> None:
    """Initialize libllama, once for the process."""
    llama_cpp.llama_log_set(log_callback, ctypes.c_void_p())
    bind("ggml_set_abort_callback", ctypes.c_void_p, type(_on_abort))(_on_abort)
    if not bind("ggml_backend_reg_count", ctypes.c_size_t)():
        # This build loads its backends at run time. Left to itself, it would also look in the current folder.
        bind("ggml_backend_load_all_from_path", None, ctypes.c_char_p)(os.fsencode(_FOLDER))
    elif backend := os.environ.get("GGML_BACKEND_PATH"):
        bind("ggml_backend_load", ctypes.c_void_p, ctypes.c_char_p)(os.fsencode(backend))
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


def exports(name: str) -> bool:
    """Tell whether libllama, or a library that it links, has this symbol."""
    return any(hasattr(library, name) for library in _LIBRARIES)


def bind(name: str, result: Any, *arguments: Any) -> Any:
    """Return a function of libllama or ggml that the binding leaves out, given its C types."""
    library = next((library for library in _LIBRARIES if hasattr(library, name)), _LIBRARIES[0])
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


def version() -> str:
    """Return the version of llama-cpp-python, which fixes that of llama.cpp."""
    return str(llama_cpp.__version__)


def features() -> str:
    """Return the backends and instruction sets that llama.cpp was compiled for."""
    return bytes(llama_cpp.llama_print_system_info()).decode()


def build_id() -> str:
    """Identify this build of llama.cpp. The text is part of the disk cache's key, so its form must not change."""
    return f"{version()} {features().encode()!r}"


def error(problem: str, remedy: str) -> ModelError | AllocationError:
    """Make the error for a call that has just failed. libllama has no error codes, so its log tells the kind."""
    failed_allocations = " ".join(filter(_FAILED_ALLOCATION.search, _errors))
    if failed_allocations:
        return AllocationError(take_error(), in_ram=bool(re.search("CPU|_cpu_|_Host", failed_allocations)))
    return ModelError(f"{problem} ({take_error()}). {remedy}")


def first_error() -> str:
    """Return the first error logged since `take_error`. The later ones only repeat that something failed."""
    return " ".join(_errors[0].split()) if _errors else "llama.cpp gave no reason"


def take_error() -> str:
    """Return `first_error`, and forget all errors."""
    first = first_error()
    _errors.clear()
    return first
