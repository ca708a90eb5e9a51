"""Loads Corral's own native library, whose source is in native/. It needs nothing of llama.cpp.

The library is compiled once for each instruction set, and the fastest form that this processor runs is used. It may be
missing, so every caller needs another way to do the work.

To add a function, define it with `EXPORT` (export.h) in any native/*.cpp, over the vectors of simd.h. Run
`make native`, and get it with `bind`. Test it for each of `instruction_sets()`.
"""

import ctypes
import hashlib
from functools import cache
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).with_name("kernels")


def _path(instruction_set: str) -> Path:
    return _FOLDER / f"{instruction_set}.so"


@cache
def _load(instruction_set: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_path(instruction_set)))


@cache
def instruction_sets() -> tuple[str, ...]:
    """Return the forms of the library that this processor runs, fastest first. There are none if it is missing."""
    try:
        ask = _load("portable").corral_instruction_sets
    except OSError:
        return ()
    ask.restype = ctypes.c_char_p
    return tuple(name for name in ask().decode().split() if _path(name).exists())


def bind(name: str, result: Any, *arguments: Any, instruction_set: str | None = None) -> Any:
    """Return a function of the library, given its C types, or None if it is missing. A call releases the GIL."""
    if not instruction_sets():
        return None
    library = _load(instruction_set or instruction_sets()[0])
    return ctypes.CFUNCTYPE(result, *arguments)((name, library)) if hasattr(library, name) else None


@cache
def build_id() -> str:
    """Identify the form in use by its name and contents, which decide how its results are rounded."""
    name = instruction_sets()[0]
    return f"{name} {hashlib.sha256(_path(name).read_bytes()).hexdigest()[:16]}"
