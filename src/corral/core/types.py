"""The array and image types that the engine and its backends share. Importing them loads no native library."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
KVState = NDArray[np.uint8]


Positions = NDArray[np.int32]
"""A column for each cell, and a row for each axis: one, or four with M-RoPE."""

KEPT_EMBEDDINGS_BYTES = 2**28
"""How much of its projector's output a model remembers."""


@dataclass(frozen=True)
class ImageGrid:
    """Where an image's cells lie."""

    at_zero: Positions
    """For an image that starts the text."""
    slope: Positions
    """1 where a position moves with the image, and 0 where it counts within it."""
    span: int
    """How far the image moves the text's position on. With M-RoPE that is less than its cells."""
    causal: bool
    """If not, each cell attends to all the others, so one step must compute them all."""

    @property
    def cells(self) -> int:
        return int(self.at_zero.shape[1])

    def at(self, position: int) -> Positions:
        return self.at_zero + self.slope * position


@dataclass(frozen=True)
class Image:
    """A picture in a prompt, or one slice of it."""

    grid: ImageGrid
    encode: Callable[[], Future[NDArray[np.float32]]]
    """Start to make a row of embeddings for each cell. That can take seconds, so it is done on another thread."""
