"""Reads the memory that a context takes from libllama's log.

libllama can lay out a context without allocating it, so no architecture needs a formula here. It gives the sizes
only to C++ callers and to its log, whose wording the exact pin of llama-cpp-python protects.
"""

import re
from dataclasses import dataclass

from corral.core.errors import ModelError

_MIB = 2**20
_CACHE = re.compile(r"(llama_kv_cache|llama_memory_recurrent): size = *([\d.]+) MiB \( *(\d+) cells")
_WINDOW_CACHE = re.compile(r"creating +SWA KV cache.*?" + _CACHE.pattern, re.DOTALL)
_COMPUTE = re.compile(r"(\S+) +compute buffer size = *([\d.]+) MiB")
_OUTPUT = re.compile(r"output buffer size = *([\d.]+) MiB")


@dataclass(frozen=True)
class Footprint:
    """The memory that a context takes, in bytes."""

    cell: float
    """The KV cache of one token in the full-attention layers."""
    window_cell: float
    """The KV cache of one token in the sliding-window layers."""
    recurrent: float
    """The state of one sequence in the recurrent layers."""
    output: float
    """One row of logits or embeddings."""
    host_compute: float
    """The compute buffers in RAM."""
    gpu_compute: float
    """The compute buffers on GPUs."""

    @classmethod
    def from_log(cls, log: str, sequences: int, *, has_cache: bool = True) -> "Footprint":
        """Parse what libllama logged while it made a context for that many sequences.

        A missing size raises `ModelError`, since counting it as 0 would let too large a model through.
        `has_cache` is false for an encoder, which has no KV cache and no recurrent state to log.
        """
        caches = [(name, _bytes_per_cell(size, cells)) for name, size, cells in _CACHE.findall(log)]
        buffers = {name: float(size) * _MIB for name, size in _COMPUTE.findall(log)}
        outputs = [float(size) for size in _OUTPUT.findall(log)]
        if has_cache and not caches:
            raise _missing_size("KV cache")
        if not buffers:
            raise _missing_size("compute buffer")
        if not outputs:
            raise _missing_size("output buffer")
        window = sum(_bytes_per_cell(size, cells) for _, size, cells in _WINDOW_CACHE.findall(log))
        host = sum(size for name, size in buffers.items() if name.startswith("CPU") or "Host" in name)
        return cls(
            cell=sum(size for name, size in caches if name == "llama_kv_cache") - window,
            window_cell=window,
            recurrent=sum(size for name, size in caches if name != "llama_kv_cache"),
            output=sum(outputs) * _MIB / sequences,
            host_compute=host,
            gpu_compute=sum(buffers.values()) - host,
        )


def _bytes_per_cell(mebibytes: str, cells: str) -> float:
    return float(mebibytes) * _MIB / int(cells)


def _missing_size(part: str) -> ModelError:
    return ModelError(
        f"llama.cpp did not log the size of the {part}, so the model's memory cannot be estimated. "
        "Install the version of llama-cpp-python that Corral requires; `corral doctor` shows the one in use."
    )
