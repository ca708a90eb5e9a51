"""Starts libllama and keeps its error messages, which are the only account of why a call failed."""

import ctypes
from collections import deque
from functools import cache

import llama_cpp

# From ggml.h. The binding's own table of levels is out of date.
_LOG_ERROR = 4

_errors: deque[str] = deque(maxlen=8)


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def log(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if level == _LOG_ERROR:
        _errors.append(text.decode(errors="replace").strip())


@cache
def start() -> None:
    llama_cpp.llama_log_set(log, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


def build() -> str:
    """The version, and the backends and instruction sets that it was compiled for."""
    return f"{llama_cpp.__version__} {llama_cpp.llama_print_system_info()!r}"


def take_error() -> str:
    """The first error logged since the last call; the later ones only repeat that something failed."""
    first = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return " ".join(first.split())
