"""Calls the native sampling kernel, native/sampling.cpp, whose structs the layouts here mirror."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from corral.core.sampling import NOISE, Pick, RowParams, Scores
from corral.core.types import Floats
from corral.llama import native

_PARAMS, _PICK = struct.Struct("3d8i"), struct.Struct("2id")
# About 2,600 entries of the noise table are above this. A lower ceiling has the kernel try more tokens for their
# noise, and a higher one more for their logit.
_NOISE_CEILING = 6


class _NoiseTable(ctypes.Structure):
    _fields_ = (
        ("values", ctypes.c_void_p),
        ("peaks", ctypes.c_void_p),
        ("size", ctypes.c_int32),
        ("peak_count", ctypes.c_int32),
        ("ceiling", ctypes.c_float),
    )


class NativeSampling:
    """The `SamplingKernel` of the native library."""

    def __init__(self, function: Any, threads: int) -> None:
        self.threads = threads
        """The most threads among which a large batch is divided."""
        self._function = function
        self._peaks = np.flatnonzero(NOISE > _NOISE_CEILING).astype(np.int32)
        self._noise = _NoiseTable(
            NOISE.ctypes.data, self._peaks.ctypes.data, len(NOISE), len(self._peaks), _NOISE_CEILING
        )

    @classmethod
    def if_built(cls, threads: int, instruction_set: str | None = None) -> "NativeSampling | None":
        """Return the kernel, or None if the library is missing."""
        pointer, number = ctypes.c_void_p, ctypes.c_int
        arguments = (ctypes.POINTER(_NoiseTable), pointer, pointer, number, number, pointer, number, number)
        function = native.bind("corral_sample", None, *arguments, instruction_set=instruction_set)
        return cls(function, threads) if function else None

    def __call__(self, params: Sequence[RowParams], rows: Sequence[Floats]) -> list[Pick]:
        count, size = len(rows), len(rows[0])
        packed = [_pack(one, len(row)) for one, row in zip(params, rows, strict=True)]
        width = 1 + min(max(one.alternatives or 0 for one in params), max(map(len, rows)))
        output = ctypes.create_string_buffer(count * width * _PICK.size)
        addresses = (ctypes.c_void_p * count)(*map(_address, rows))
        self._function(
            self._noise,
            (ctypes.c_char_p * count)(*packed),
            addresses,
            count,
            size,
            output,
            width,
            self.threads,
        )
        return [_unpack(output, index * width, one, len(rows[index])) for index, one in enumerate(params)]


def _address(row: Floats) -> int:
    """Return where a row lies. ctypes refuses one that is read-only or not contiguous."""
    if row.dtype != np.float32:
        raise ValueError(f"logits of type {row.dtype} cannot be sampled")
    return ctypes.addressof(ctypes.c_float.from_buffer(row.data))


def _pack(params: RowParams, size: int) -> bytes:
    cuts, noise, allowed = params.cuts, params.noise, params.allowed or b""
    alternatives = -1 if params.alternatives is None else min(params.alternatives, size)
    header = _PARAMS.pack(
        cuts.top_p,
        cuts.min_p,
        cuts.temperature,
        min(cuts.top_k, size),
        size,
        noise.start,
        noise.stride,
        sum(map(len, params.edits)),
        len(allowed),
        alternatives,
        0,
    )
    return b"".join([header, *map(np.ndarray.tobytes, params.edits), allowed])


def _unpack(output: "ctypes.Array[ctypes.c_char]", first: int, params: RowParams, size: int) -> Pick:
    token, rank, logprob = _PICK.unpack_from(output, first * _PICK.size)
    if params.alternatives is None or token < 0:
        return Pick(token)
    places = range(first + 1, first + 1 + min(params.alternatives, size))
    top = (_PICK.unpack_from(output, place * _PICK.size) for place in places)
    return Pick(token, Scores(logprob, rank, [(other, value) for other, _, value in top if other >= 0]))
