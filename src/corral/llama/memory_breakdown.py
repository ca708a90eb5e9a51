"""Asks libllama how much memory a model and its context take on each device.

libllama can lay out both without allocating them, so no architecture needs a formula here. But it offers the sizes
only as a C++ `std::map`. This module calls that function by its mangled name and walks the map's tree.
"""

from collections.abc import Iterator
from ctypes import Structure, c_bool, c_size_t, c_void_p
from dataclasses import dataclass

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from corral.core.errors import ModelError
from corral.llama import devices, library
from corral.llama.params import Placement

PerDevice = NDArray[np.float64]
"""A number of bytes for each device: first for RAM, and then for each GPU in use."""

_ITANIUM_NAME = "_Z26llama_get_memory_breakdownPK13llama_context"
_MSVC_NAME = (
    "?llama_get_memory_breakdown@@YA?AV?$map@PEAUggml_backend_buffer_type@@Ullama_memory_breakdown_data@@"
    "U?$less@PEAUggml_backend_buffer_type@@@std@@V?$allocator@U?$pair@QEAUggml_backend_buffer_type@@"
    "Ullama_memory_breakdown_data@@@std@@@4@@std@@PEBUllama_context@@@Z"
)
_LOWEST_ADDRESS = 4096


@dataclass(frozen=True)
class MemoryUse:
    """The memory that something takes on each device."""

    weights: PerDevice
    cache: PerDevice
    """The KV cache, the state of sliding-window and recurrent layers, and any cache of experts."""
    compute: PerDevice

    def __add__(self, other: "MemoryUse") -> "MemoryUse":
        return MemoryUse(self.weights + other.weights, self.cache + other.cache, self.compute + other.compute)

    def __mul__(self, factor: float) -> "MemoryUse":
        return MemoryUse(self.weights * factor, self.cache * factor, self.compute * factor)

    @property
    def total(self) -> PerDevice:
        return self.weights + self.cache + self.compute


def measure(context: llama_cpp.llama_context_p, placement: Placement) -> MemoryUse:
    """Return the memory of a context and its model, without the buffer for outputs."""
    use = np.zeros((1 + len(placement.gpus), 3))
    rows = {gpu.handle: row for row, gpu in enumerate(placement.gpus, 1)}
    for buffer_type, *sizes in _entries(context):
        device = library.bind("ggml_backend_buft_get_device", c_void_p, c_void_p)(buffer_type)
        # A GPU's pinned buffers lie in RAM.
        is_host = library.bind("ggml_backend_buft_is_host", c_bool, c_void_p)(buffer_type)
        if not is_host and device and devices.spans_gpus(device):
            use[1:] += np.outer(placement.fractions, sizes)
        else:
            use[0 if is_host else rows.get(device, 0)] += sizes
    return MemoryUse(*use.T)


class _Map(Structure):
    """Room for any standard library's `std::map`. Like one, it is too large to be returned in registers."""

    _fields_ = (("words", c_size_t * 6),)


def _entries(context: llama_cpp.llama_context_p) -> list[list[int]]:
    """Return each buffer type with the bytes of its weights, its cache and its compute buffer.

    The map's few nodes are never freed, since its destructor is not exported.
    """
    name = _MSVC_NAME if library.exports(_MSVC_NAME) else _ITANIUM_NAME
    if not library.exports(name):
        raise ModelError(
            "This build of llama.cpp does not tell its memory use, so no model can be planned. "
            "Install the version of llama-cpp-python that Corral requires; `corral doctor` shows the one in use."
        )
    words = library.bind(name, _Map, c_void_p)(context).words
    if name == _MSVC_NAME:
        return [*_walk(_node(words[0])[1], children=(0, 2), leaf=words[0])]
    # The map is never empty. Its third word is its root in libstdc++, and its size in libc++.
    if words[2] >= _LOWEST_ADDRESS:
        return [*_walk(words[2], children=(2, 3))]
    return [*_walk(words[1], children=(0, 1))]


def _walk(address: int, children: tuple[int, int], leaf: int = 0) -> Iterator[list[int]]:
    """Yield the entries of a red-black tree. `children` are the words of a node that point to its children."""
    if address != leaf:
        node = _node(address)
        yield node[4:]
        for child in children:
            yield from _walk(node[child], children, leaf)


def _node(address: int) -> list[int]:
    """Read a node. In every standard library it has four words of links and colour, and then the entry."""
    return list((c_size_t * 8).from_address(address))
