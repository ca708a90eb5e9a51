"""The plain data that the engine's sampler and the native sampling kernel share.

The engine may not import native code, so a backend hands it a `SamplingKernel`. Both compute the same draw.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from corral.core.types import Floats

NOISE_BITS = 20
NOISE: Floats = np.random.RandomState(0).gumbel(size=2**NOISE_BITS).astype(np.float32)
"""A table of Gumbel noise, larger than any vocabulary. NumPy never changes the numbers that RandomState gives."""

Edits: TypeAlias = NDArray[np.float64]
"""Changes to single logits, which apply in order. Each is a row of a token id, a factor and a bias.

A positive logit is divided by the factor, and a negative one is multiplied by it. Then the bias is added.
"""


class Noise(Struct, frozen=True):
    """The random numbers of one position: a token's is `NOISE[(start + token * stride) % len(NOISE)]`."""

    start: int
    stride: int
    """This is odd, so that no two tokens share an entry."""


class Cuts(Struct, frozen=True):
    """The filters that the kernel knows, in the order in which they apply. The defaults leave the row as it is."""

    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    temperature: float = 1


class RowParams(Struct, frozen=True):
    """All that the kernel needs, apart from the logits, to pick one token."""

    cuts: Cuts
    noise: Noise
    allowed: bytes | None
    """A bit for each token that a grammar allows, lowest first, or None to allow all."""
    edits: Sequence[Edits]
    alternatives: int | None
    """How many of the likeliest tokens get a logprob besides the picked one, or None for no logprobs."""


class Scores(Struct, frozen=True):
    """A token's logprob and rank under the model's own logits, and the likeliest tokens with their logprobs."""

    logprob: float
    rank: int
    top: list[tuple[int, float]]


class Pick(Struct, frozen=True):
    """The outcome for one row of logits."""

    token: int
    """The token, or else `ALL_FORBIDDEN` or `NOT_NUMBERS`."""
    scores: Scores | None = None


ALL_FORBIDDEN, NOT_NUMBERS = -1, -2

SamplingKernel = Callable[[Sequence[RowParams], Sequence[Floats]], list[Pick]]
"""Picks a token from each row of logits. It may overwrite the rows for which no logprobs are wanted."""
