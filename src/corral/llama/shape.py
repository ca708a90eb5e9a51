"""The sizes for which a context allocates its memory."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    cells: int
    sequences: int
    batch_tokens: int
    outputs: int
    threads: int
