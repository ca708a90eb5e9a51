"""The array and image types that the engine and its backends share. Importing them loads no native library."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
FLOAT_BYTES = np.dtype(np.float32).itemsize

KVState = NDArray[np.uint8]
"""The serialized KV cache or recurrent state of a sequence."""

Positions = NDArray[np.int32]
"""The positions of an image's KV cells: a column for each cell, and one row, or four with M-RoPE."""

KEPT_EMBEDDINGS_BYTES = 2**28
"""The size of each model's cache of image embeddings."""


@dataclass(frozen=True)
class ImageGrid:
    """The positions that an image's cells take in a sequence."""

    at_zero: Positions
    """The positions for an image that starts the sequence."""
    slope: Positions
    """1 for a position that moves with the image's start, and 0 for one that counts within the image."""
    span: int
    """The number of text positions that the image takes. With M-RoPE, that is fewer than its cells."""
    causal: bool
    """Whether attention within the image is causal. If not, one step must compute all of its cells."""

    @property
    def cells(self) -> int:
        return int(self.at_zero.shape[1])

    def at(self, position: int) -> Positions:
        """Return the positions of the cells for an image that starts at `position`."""
        return self.at_zero + self.slope * position


@dataclass(frozen=True)
class Image:
    """An image in a prompt, or one slice of it."""

    grid: ImageGrid
    encode: Callable[[], Future[Floats]]
    """Starts to compute a row of embeddings for each cell. That can take seconds, so it runs on another thread."""
