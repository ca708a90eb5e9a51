"""Judges from a model's size alone whether it fits a machine, and chooses the quant that suits the machine best.

This is for models that are not downloaded yet. Loading a model works its memory out exactly.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from corral.catalog.filenames import is_quant, quant_bits
from corral.catalog.labels import default_label

Fit = Literal["gpu", "partly gpu", "cpu", "too large"]
"""Where a model would run: all on GPUs, split between GPUs and RAM, all in RAM, or nowhere."""

# A rough measure of what a worker needs beside its weights: the process, a small KV cache and the compute buffers.
_PROCESS_BYTES, _OVERHEAD_FACTOR = 250 * 10**6, 1.15
# Quality falls quickly below the first, and hardly rises above the second.
_LEAST_GOOD_BITS, _MOST_USEFUL_BITS = 4, 8


@dataclass(frozen=True)
class Capacity:
    """The memory that a machine has for one model."""

    ram_bytes: int
    gpu_bytes: int = 0
    """The memory of all its GPUs together."""
    gpu_uses_ram: bool = False
    """Whether `gpu_bytes` is a part of the RAM, as with Metal and integrated GPUs."""

    def fit(self, size_bytes: int) -> Fit:
        """Return where a model with files of this size would run."""
        if size_bytes <= largest_file(self.gpu_bytes):
            return "gpu"
        if size_bytes > largest_file(self.ram_bytes + (0 if self.gpu_uses_ram else self.gpu_bytes)):
            return "too large"
        return "partly gpu" if self.gpu_bytes else "cpu"


def largest_file(memory_bytes: int) -> int:
    """Return the size of the largest model that runs in this much memory."""
    return int((memory_bytes - _PROCESS_BYTES) / _OVERHEAD_FACTOR)


def best_label(sizes: Mapping[str, int], capacity: Capacity) -> str | None:
    """Return the best of a repository's quants that fits, given the size of each. With none, return the usual one.

    A quant above the usual is slower, so it is taken only on a card that keeps half its memory for the context.
    """
    usual = default_label(sizes)
    if usual is None or not is_quant(usual):
        return usual
    quants = sorted(filter(is_quant, sizes), key=sizes.__getitem__, reverse=True)
    larger, rest = quants[: quants.index(usual)], quants[quants.index(usual) :]
    half_card = 0 if capacity.gpu_uses_ram else largest_file(capacity.gpu_bytes // 2)
    choices = (
        *(one for one in larger if quant_bits(one) <= _MOST_USEFUL_BITS and sizes[one] <= half_card),
        *(one for one in rest if quant_bits(one) >= _LEAST_GOOD_BITS and capacity.fit(sizes[one]) == "gpu"),
        *(one for one in rest if capacity.fit(sizes[one]) != "too large"),
    )
    return choices[0] if choices else usual
