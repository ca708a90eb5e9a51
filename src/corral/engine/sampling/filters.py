"""Samplers that drop or rescore candidates by their probabilities alone. Each is given at least two."""

import hashlib
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from corral.config.options import Options, Stage
from corral.core.errors import CorralError, InvalidRequestError, ModelError
from corral.core.types import Floats

# MERGED: The tokens that are still in the running at one position, and the chance that decides between them.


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


Filter = Callable[[Candidates, Options], None]

# As good as greedy, and no logit overflows when divided by it.
_COLDEST = 1e-9


def active(options: Options) -> dict[Stage, Filter]:
    switches: dict[Stage, tuple[Filter, object]] = {
        "top_k": (top_k, options.top_k > 0),
        "top_a": (top_a, options.top_a),
        "tfs": (tail_free, options.tfs < 1),
        "typical_p": (typical, options.typical_p < 1),
        "top_p": (top_p, options.top_p < 1),
        "min_p": (min_p, options.min_p),
        "xtc": (exclude_top_choices, options.xtc_probability and options.xtc_threshold <= 0.5),
        "temperature": (temperature, True),
    }
    return {stage: function for stage, (function, on) in switches.items() if on}


def top_k(candidates: Candidates, options: Options) -> None:
    candidates.keep_first(options.top_k)


def top_a(candidates: Candidates, options: Options) -> None:
    probabilities = candidates.probabilities()
    candidates.keep_first(np.count_nonzero(probabilities >= options.top_a * probabilities[0] ** 2))


def tail_free(candidates: Candidates, options: Options) -> None:
    if len(candidates) > 2:
        bends = np.abs(np.diff(candidates.probabilities(), 2))
        shares = bends / bends.sum() if bends.sum() > 1e-6 else np.full(len(bends), 1 / len(bends))
        count = int(shares.cumsum().searchsorted(options.tfs, "right"))
        if options.formulas == "koboldai":
            candidates.keep_first(count + 1)
        elif max(count, 1) < len(shares):
            candidates.keep_first(count)


def typical(candidates: Candidates, options: Options) -> None:
    logprobs = candidates.logprobs()
    order = np.abs(logprobs + _entropy(logprobs)).argsort()
    candidates.keep(np.sort(order[: _holding(logprobs[order], options.typical_p)]))


def top_p(candidates: Candidates, options: Options) -> None:
    candidates.keep_first(_holding(candidates.scores - candidates.scores[0], options.top_p))


def top_p_count(logits: Floats, options: Options) -> int:
    """How many of a whole row `top_p` would keep. Sorting bare values is far quicker than ranking their ids."""
    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max())
    total = float(weights.sum(dtype=np.float64))
    # All that are lighter than this hold too little, even together, to be needed.
    heavy = np.sort(weights[weights >= (1 - options.top_p) * total / len(weights)])[::-1]
    return int(heavy.cumsum(dtype=np.float64).searchsorted(options.top_p * total)) + 1


def min_p(candidates: Candidates, options: Options) -> None:
    scores = candidates.scores
    candidates.keep_first(np.count_nonzero(scores >= scores[0] + math.log(options.min_p)))


def exclude_top_choices(candidates: Candidates, options: Options) -> None:
    if candidates.happens(options.xtc_probability):
        above = int(np.count_nonzero(candidates.probabilities() >= options.xtc_threshold))
        candidates.keep(slice(max(above - 1, 0), None))


def temperature(candidates: Candidates, options: Options) -> None:
    heat = options.temperature
    if options.dynatemp_range:
        lowest, highest = max(heat - options.dynatemp_range, 0), heat + options.dynatemp_range
        doubt = min(_entropy(candidates.logprobs()) / math.log(len(candidates)), 1)
        heat = lowest + (highest - lowest) * doubt**options.dynatemp_exponent
    candidates.scores /= max(heat, _COLDEST)
    if factor := options.smoothing_factor:
        top, curve = candidates.scores[0], options.smoothing_curve
        below = candidates.scores - top
        candidates.rescore(top - factor * below**2 * ((3 - curve) - below * (curve - 1)) / 2)


def _entropy(logprobs: Doubles) -> float:
    return abs(float((np.exp(logprobs) * logprobs).sum()))


def _holding(scores: Doubles, probability: float) -> int:
    """How many of the first candidates it takes to hold `probability`."""
    sums = np.exp(scores).cumsum()
    return int(sums.searchsorted(probability * sums[-1])) + 1
