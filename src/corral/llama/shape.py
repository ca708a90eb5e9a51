"""The sizes for which a context allocates its memory."""

from dataclasses import dataclass

STEP_TOKENS = 512
"""The default of `batch_tokens`."""


@dataclass(frozen=True)
class ContextSize:
    cells: int
    sequences: int
    batch_tokens: int
    outputs: int
    threads: int
    pools: bool = False
    """It gives embeddings, even of a model that generates."""
