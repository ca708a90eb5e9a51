"""Builds ggml's tensors outside of libllama, so that our kernels can be checked against them."""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Self

from corral.llama.library import bind

# Values of ggml_type, from ggml.h.
F32, F16, Q4_0, Q8_0, I32 = 0, 1, 2, 8, 26


class _InitParams(ctypes.Structure):
    """ggml's `ggml_init_params`."""

    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Tensors:
    """A `ggml_context` that holds only descriptions. Its tensors are addresses, and are valid until it is closed."""

    def __init__(self) -> None:
        self.handle: int = bind("ggml_init", c_void_p, _InitParams)(_InitParams(2**20, None, True))
        self._buffers: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for buffer in self._buffers:
            bind("ggml_backend_buffer_free", None, c_void_p)(buffer)
        bind("ggml_free", None, c_void_p)(self.handle)

    def new(self, kind: int, shape: Sequence[int]) -> int:
        """Describe a tensor. As always in ggml, the first axis is the innermost."""
        new_tensor = bind("ggml_new_tensor", c_void_p, c_void_p, c_int, c_int, c_void_p)
        return int(new_tensor(self.handle, kind, len(shape), (c_int64 * len(shape))(*shape)))

    def attention(self, sources: Sequence[int | None], scale: float, max_bias: float, soft_cap: float) -> int:
        """Describe flash attention over queries, keys, values, a mask, sinks and cells. The last three may be None."""
        *first, sinks, cells = sources
        name, tensors = (
            ("ggml_flash_attn_ext_rows", [*first, cells]) if cells else ("ggml_flash_attn_ext", first)
        )
        describe = bind(name, c_void_p, c_void_p, *[c_void_p] * len(tensors), c_float, c_float, c_float)
        node = describe(self.handle, *tensors, scale, max_bias, soft_cap)
        bind("ggml_flash_attn_ext_add_sinks", None, c_void_p, c_void_p)(node, sinks)
        return int(node)

    def product(self, weights: int, inputs: int) -> int:
        """Describe a matrix product."""
        return int(bind("ggml_mul_mat", *[c_void_p] * 4)(self.handle, weights, inputs))

    def custom(self, function: int, user_data: int) -> int:
        """Describe a custom operation that has no sources, and runs on all threads."""
        types = (c_void_p, c_int, *[c_int64] * 4, c_void_p, c_int, c_void_p, c_int, c_void_p)
        describe = bind("ggml_custom_4d", c_void_p, *types)
        return int(describe(self.handle, F32, 1, 1, 1, 1, None, 0, function, -1, user_data))

    def allocate(self) -> int:
        """Give memory in RAM to the tensors that have none yet, and return its buffer."""
        kind = bind("ggml_backend_cpu_buffer_type", c_void_p)()
        allocate = bind("ggml_backend_alloc_ctx_tensors_from_buft", c_void_p, c_void_p, c_void_p)
        self._buffers.append(allocate(self.handle, kind))
        return self._buffers[-1]


def data_address(tensor: int) -> int:
    return int(bind("ggml_get_data", c_void_p, c_void_p)(tensor))


def row_bytes(kind: int, size: int) -> int:
    return int(bind("ggml_row_size", c_size_t, c_int, c_int64)(kind, size))
