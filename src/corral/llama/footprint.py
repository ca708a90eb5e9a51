"""What a model's state costs, measured on two tokens instead of worked out for each architecture."""

import time
from dataclasses import dataclass

from corral.llama.context import Context, Shape
from corral.llama.model import Model


@dataclass(frozen=True)
class Footprint:
    cell_bytes: int
    """One token in the layers that attend to everything."""
    window_cell_bytes: int
    """One token in the sliding-window layers."""
    recurrent_bytes: int
    """One sequence in the recurrent layers."""
    step_seconds: float
    """A first idea of what one token takes."""


def measure(model: Model, threads: int) -> Footprint:
    """Also pages the weights in, which the first request would otherwise wait for."""
    context = Context(model, Shape(cells=256, sequences=1, batch_tokens=1, outputs=1, threads=threads))
    whole, running = [], []
    for position in range(2):
        context.add(0, position, [model.vocab.bos or 0], outputs=1)
        started = time.perf_counter()
        context.decode()
        step_seconds = time.perf_counter() - started
        whole.append(context.state_bytes(0, running_only=False))
        running.append(context.state_bytes(0, running_only=True))
    context.close()
    window_cell_bytes = running[1] - running[0]
    return Footprint(
        cell_bytes=whole[1] - whole[0] - window_cell_bytes,
        window_cell_bytes=window_cell_bytes,
        recurrent_bytes=running[0] - window_cell_bytes if model.is_recurrent else 0,
        step_seconds=step_seconds,
    )
