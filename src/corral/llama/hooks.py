"""Puts Corral's own attention and matrix product in the place of ggml's, for the layers that run on the CPU."""

import ctypes
from ctypes import c_bool, c_int64, c_uint64, c_void_p
from functools import cache

import llama_cpp

from corral.llama import devices, ggml, library, native

# The type and shape of each source of a small attention node, and then of that node.
_SAMPLES = (
    (ggml.F32, (32, 3, 4, 2)),
    (ggml.Q8_0, (32, 7, 2, 1)),
    (ggml.Q4_0, (64, 7, 2, 1)),
    (ggml.F16, (5, 3, 1, 2)),
    (ggml.F32, (4, 1, 1, 1)),
    (ggml.I32, (5, 2, 1, 1)),
    (ggml.F32, (64, 4, 3, 2)),
)


class _Sample(ctypes.Structure):
    """`Sample` in native/hook.cpp."""

    _fields_ = (
        ("tensor", c_void_p),
        ("type", c_int64),
        ("ne", c_int64 * 4),
        ("row_bytes", c_int64),
        ("buffer", c_void_p),
        ("data", c_void_p),
    )


class UnavailableError(Exception):
    """Says why our kernels cannot run here."""


class Hook:
    """The callback with which one context uses our kernels, and their working memory."""

    def __init__(self, instruction_set: str | None = None) -> None:
        """Check that ggml's tensors are laid out as the kernels assume, before they can compute with any."""
        self._instruction_set = instruction_set
        new = native.bind("corral_hook_new", *[c_void_p] * 5, instruction_set=instruction_set)
        if not new:
            raise UnavailableError("Corral was built without its native library")
        with ggml.Tensors() as tensors:
            sources = [tensors.new(kind, shape) for kind, shape in _SAMPLES[:-1]]
            node = tensors.attention(sources, scale=1, max_bias=2, soft_cap=3)
            buffer = tensors.allocate()
            samples = [
                _Sample(
                    tensor, kind, shape, ggml.row_bytes(kind, shape[0]), buffer, ggml.data_address(tensor)
                )
                for tensor, (kind, shape) in zip([*sources, node], _SAMPLES, strict=True)
            ]
            is_host = library.bind("ggml_backend_buffer_is_host", c_bool, c_void_p)
            custom = tensors.custom(function=1, user_data=2)
            # An accelerator such as BLAS computes products in host memory too, and would abort on a custom operation.
            product = None if devices.has_accelerator() else tensors.product(sources[1], sources[0])
            self.state = new((_Sample * len(samples))(*samples), custom, product, is_host)
        if not self.state:
            raise UnavailableError("this llama.cpp's tensors are not laid out as Corral's kernels expect")
        visit = native.bind("corral_hook_visit", c_bool, instruction_set=instruction_set)
        self.callback = ctypes.cast(visit, llama_cpp.ggml_backend_sched_eval_callback)

    @property
    def calls(self) -> int:
        """How many times one of the kernels has run."""
        count = native.bind("corral_hook_calls", c_uint64, c_void_p, instruction_set=self._instruction_set)
        return int(count(self.state))

    def close(self) -> None:
        """Free the working memory. The context must not compute again."""
        native.bind("corral_hook_free", None, c_void_p, instruction_set=self._instruction_set)(self.state)


@cache
def why_unavailable() -> str | None:
    """Return the reason why ggml's kernels run on this machine instead of ours, or None if ours do."""
    if native.instruction_sets() == ("portable",):
        return "Corral's kernels need AVX2 or NEON"
    try:
        Hook().close()
    except UnavailableError as error:
        return str(error)
    return None
