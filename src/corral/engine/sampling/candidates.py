"""The tokens that are still in the running at one position, and the chance that decides between them."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from corral.core.errors import CorralError, InvalidRequestError, ModelError
from corral.llama.context import Floats

Ids = NDArray[np.intp]
Doubles = NDArray[np.float64]

# Larger than any vocabulary. RandomState, since NumPy never changes its streams.
_NOISE_BITS = 20
_NOISE: Floats = np.random.RandomState(0).gumbel(size=2**_NOISE_BITS).astype(np.float32)
_LOWEST = float(np.finfo(np.float32).min)


class Candidates:
    """Never empty, and always likeliest first. All their randomness comes from `key`."""

    __slots__ = ("_key", "ids", "scores")

    def __init__(self, logits: Floats, count: int, key: bytes) -> None:
        self._key = key
        self.ids: Ids = logits.argmax(0, keepdims=True) if count == 1 else likeliest(logits, count)
        self.scores: Doubles = logits.take(self.ids).astype(np.float64)
        if not (len(self.ids) and math.isfinite(self.scores[0])):
            raise _no_candidate(logits)

    def __len__(self) -> int:
        return len(self.ids)

    def logprobs(self) -> Doubles:
        shifted: Doubles = self.scores - self.scores[0]
        return shifted - math.log(np.exp(shifted).sum())

    def probabilities(self) -> Doubles:
        return np.exp(self.logprobs())

    def keep(self, which: slice | Ids) -> None:
        self.ids, self.scores = self.ids[which], self.scores[which]

    def keep_first(self, count: int | np.integer) -> None:
        self.keep(slice(max(count, 1)))

    def rescore(self, scores: Doubles) -> None:
        """Those that now score minus infinity are dropped."""
        self.scores = scores
        self.keep(np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > -np.inf)])

    def draw(self, scores: Doubles) -> int:
        """The index of one, drawn by the softmax of `scores`.

        This is the Gumbel-max trick. Unlike a draw from the cumulative sum, it is not upset when rounding swaps two
        other tokens' ranks, so a seed gives the same reply in far more batch shapes.
        """
        if len(scores) == 1:
            return 0
        # A token's noise depends only on the key and its id: the key picks a way through the table.
        digest, last = _digest(self._key), len(_NOISE) - 1
        stride, start = digest >> (64 - _NOISE_BITS) | 1, digest & last
        return int((scores - scores[0] + _NOISE.take((self.ids * stride + start) & last)).argmax())

    def happens(self, probability: float) -> bool:
        return _digest(self._key + b"coin") < probability * 2**64


def likeliest(logits: Floats, count: int) -> Ids:
    """The ids of up to `count` of the highest logits, highest first; none if any logit is not a number."""
    groups = 8 * count
    if groups < len(logits):
        # The count-th highest of the groups' maxima is a floor that few logits pass: far quicker than a partition.
        maxima = np.maximum.reduce(logits[: len(logits) // groups * groups].reshape(-1, groups))
        maxima.sort()
        highest, floor = maxima[-1], max(float(maxima[-count]), _LOWEST)
    else:
        highest, floor = logits.max(), _LOWEST
    ids = (logits >= (math.nan if math.isnan(highest) else floor)).nonzero()[0]
    return ids.take(logits.take(ids).argsort()[: -count - 1 : -1])


def _no_candidate(logits: Floats) -> CorralError:
    if logits.max() == -math.inf:
        return InvalidRequestError(
            "Every token that may come next is forbidden. "
            "Leave out logit_bias, custom_token_bans or ignore_eos, or loosen the constraint."
        )
    return ModelError("The model gave no usable token: its logits are not numbers.")


def _digest(key: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())
