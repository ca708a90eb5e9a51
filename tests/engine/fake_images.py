"""Made-up images for the scheduler's tests, with an encoder that takes a few steps."""

from concurrent.futures import Future
from functools import partial

import numpy as np

from corral.core.types import Image, ImageGrid
from corral.engine.tokens import image_tokens


def grid(width, height, layout):
    """Return the grid of an image whose `layout` is "plain", "whole" (non-causal) or "stacked" (M-RoPE)."""
    cells = np.arange(width * height, dtype=np.int32)
    if layout != "stacked":
        return ImageGrid(cells[None], np.ones_like(cells)[None], len(cells), causal=layout == "plain")
    at_zero = np.array([cells * 0, cells // width, cells % width, cells * 0])
    return ImageGrid(at_zero, np.array([[1], [1], [1], [0]], np.int32), max(width, height), causal=True)


class FakeImages:
    """Four images and their encoder. The last is larger than the token budget, which only a causal one may be."""

    def __init__(self, layout, embed, delay_steps=3):
        self.tokens, self.images, self.embeddings = [], {}, {}
        self.encoded = 0
        self._delay_steps, self._pending = delay_steps, []
        for seed, size in enumerate([(2, 2), (6, 3), (6, 3), (5, 4) if layout == "whole" else (5, 9)]):
            shape = grid(*size, layout)
            self.tokens.append(tokens := image_tokens(bytes([seed]), shape.cells, shape.span))
            self.images[tokens[0]] = Image(shape, partial(self._encode, tokens[0]))
            self.embeddings[tokens[0]] = embed(tokens, shape)

    def among(self, tokens):
        """Return the images in `tokens`, by the index of each one's first cell."""
        return {index: self.images[token] for index, token in enumerate(tokens) if token in self.images}

    def _encode(self, first):
        self._pending.append([self._delay_steps, future := Future(), self.embeddings[first]])
        return future

    def tick(self):
        """Advance the encoder by one step."""
        for entry in self._pending:
            entry[0] -= 1
            _, future, result = entry
            if not (entry[0] or future.cancelled()):
                self.encoded += 1
                (future.set_exception if isinstance(result, Exception) else future.set_result)(result)
