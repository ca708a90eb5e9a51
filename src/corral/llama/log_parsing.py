"""What a context costs. libllama lays one out without allocating it, so no architecture needs a formula here."""

import re
from dataclasses import dataclass

_MIB = 2**20
_CACHE = re.compile(r"(llama_kv_cache|llama_memory_recurrent): size = *([\d.]+) MiB \( *(\d+) cells")
_WINDOW_CACHE = re.compile(r"creating +SWA KV cache.*?" + _CACHE.pattern, re.DOTALL)
_COMPUTE = re.compile(r"(\S+) +compute buffer size = *([\d.]+) MiB")
_OUTPUT = re.compile(r"output buffer size = *([\d.]+) MiB")


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    cell: float
    """One token in the layers that attend to everything."""
    window_cell: float
    """One token in the sliding-window layers."""
    recurrent: float
    """One sequence in the recurrent layers."""
    output: float
    """One row of logits or embeddings."""
    compute: float
    gpu_compute: float

    @classmethod
    def from_log(cls, said: str, sequences: int) -> "Footprint":
        """From what was logged while a context was made: the call that gives these figures is C++."""
        caches = [(name, _per_cell(size, cells)) for name, size, cells in _CACHE.findall(said)]
        window = sum(_per_cell(size, cells) for _, size, cells in _WINDOW_CACHE.findall(said))
        buffers = {name: float(size) * _MIB for name, size in _COMPUTE.findall(said)}
        compute = sum(size for name, size in buffers.items() if name.startswith("CPU") or "Host" in name)
        return cls(
            cell=sum(size for name, size in caches if name == "llama_kv_cache") - window,
            window_cell=window,
            recurrent=sum(size for name, size in caches if name != "llama_kv_cache"),
            output=sum(map(float, _OUTPUT.findall(said))) * _MIB / sequences,
            compute=compute,
            gpu_compute=sum(buffers.values()) - compute,
        )


def _per_cell(mebibytes: str, cells: str) -> float:
    return float(mebibytes) * _MIB / int(cells)
