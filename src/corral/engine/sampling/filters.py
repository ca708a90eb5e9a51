"""The sorted candidates for the next token, and the filters that drop or rescore them: top-k, top-p and their kin.

A filter goes by probabilities alone. `config/options.py` says what each one does, and `sampler.build_chain` puts
them in order.
"""

import hashlib
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from corral.config.options import Options
from corral.core.errors import CorralError, InvalidRequestError, ModelError
from corral.core.types import Floats

Ids = NDArray[np.intp]
Doubles = NDArray[np.float64]
Filter = Callable[["Candidates", Options], None]
"""A step of the sampler chain that edits the candidates in place. It is always given at least two."""

# A table of Gumbel noise, larger than any vocabulary. NumPy never changes the numbers that RandomState gives.
_NOISE_BITS = 20
_NOISE: Floats = np.random.RandomState(0).gumbel(size=2**_NOISE_BITS).astype(np.float32)
_LOWEST = float(np.finfo(np.float32).min)
# This temperature is as good as greedy, and no logit overflows when divided by it.
_MIN_TEMPERATURE = 1e-9


class Candidates:
    """The tokens that may still be picked at one position, with their scores.

    There is always at least one, and the likeliest comes first. All randomness comes from `key`.
    """

    __slots__ = ("_key", "ids", "scores")

    def __init__(self, logits: Floats, count: int, key: bytes) -> None:
        self._key = key
        self.ids: Ids = logits.argmax(0, keepdims=True) if count == 1 else likeliest(logits, count)
        self.scores: Doubles = logits.take(self.ids).astype(np.float64)
        if not (len(self.ids) and math.isfinite(self.scores[0])):
            raise _no_candidate_error(logits)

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
        """Keep the `count` likeliest candidates, but at least one."""
        self.keep(slice(max(count, 1)))

    def rescore(self, scores: Doubles) -> None:
        """Replace the scores and sort again. Candidates that now score minus infinity are dropped."""
        self.scores = scores
        self.keep(np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > -np.inf)])

    def draw(self, scores: Doubles) -> int:
        """Draw a candidate by the softmax of `scores`, and return its index.

        This is the Gumbel-max trick. Unlike a draw from the cumulative sum, it is not upset when rounding swaps two
        other tokens' ranks, so a seed gives the same reply in far more batch shapes.
        """
        if len(scores) == 1:
            return 0
        # A token's noise depends only on the key and its id: the key picks a start and a stride in the table.
        digest, last = _digest(self._key), len(_NOISE) - 1
        stride, start = digest >> (64 - _NOISE_BITS) | 1, digest & last
        return int((scores - scores[0] + _NOISE.take((self.ids * stride + start) & last)).argmax())

    def flip_coin(self, probability: float) -> bool:
        """Return True with this probability, independently of the draw."""
        return _digest(self._key + b"coin") < probability * 2**64


def likeliest(logits: Floats, count: int) -> Ids:
    """Return the ids of up to `count` of the highest logits, highest first. Return none if a logit is NaN."""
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


def top_k(candidates: Candidates, options: Options) -> None:
    candidates.keep_first(options.top_k)


def top_a(candidates: Candidates, options: Options) -> None:
    probabilities = candidates.probabilities()
    candidates.keep_first(np.count_nonzero(probabilities >= options.top_a * probabilities[0] ** 2))


def tail_free(candidates: Candidates, options: Options) -> None:
    if len(candidates) > 2:
        curvature = np.abs(np.diff(candidates.probabilities(), 2))
        total = curvature.sum()
        shares = curvature / total if total > 1e-6 else np.full(len(curvature), 1 / len(curvature))
        count = int(shares.cumsum().searchsorted(options.tfs, "right"))
        if options.formula_rules.tfs_keeps_one_more:
            candidates.keep_first(count + 1)
        elif max(count, 1) < len(shares):
            candidates.keep_first(count)


def typical_p(candidates: Candidates, options: Options) -> None:
    logprobs = candidates.logprobs()
    order = np.abs(logprobs + _entropy(logprobs)).argsort()
    candidates.keep(np.sort(order[: _count_to_reach(logprobs[order], options.typical_p)]))


def top_p(candidates: Candidates, options: Options) -> None:
    candidates.keep_first(_count_to_reach(candidates.scores - candidates.scores[0], options.top_p))


def top_p_count(logits: Floats, options: Options) -> int:
    """Count the tokens of a whole row that `top_p` keeps. Sorting values is far quicker than ranking their ids."""
    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max())
    total = float(weights.sum(dtype=np.float64))
    # The tokens below this weight hold too little probability, even together, to be needed.
    heavy = np.sort(weights[weights >= (1 - options.top_p) * total / len(weights)])[::-1]
    return int(heavy.cumsum(dtype=np.float64).searchsorted(options.top_p * total)) + 1


def min_p(candidates: Candidates, options: Options) -> None:
    scores = candidates.scores
    candidates.keep_first(np.count_nonzero(scores >= scores[0] + math.log(options.min_p)))


def xtc(candidates: Candidates, options: Options) -> None:
    """XTC ("exclude top choices"): sometimes drop all but the least likely candidate above the threshold."""
    if candidates.flip_coin(options.xtc_probability):
        above = int(np.count_nonzero(candidates.probabilities() >= options.xtc_threshold))
        candidates.keep(slice(max(above - 1, 0), None))


def temperature(candidates: Candidates, options: Options) -> None:
    """Divide the scores by the temperature, which may be dynamic, and then apply smoothing."""
    divisor = options.temperature
    if options.dynatemp_range:
        lowest, highest = max(divisor - options.dynatemp_range, 0), divisor + options.dynatemp_range
        relative_entropy = min(_entropy(candidates.logprobs()) / math.log(len(candidates)), 1)
        divisor = lowest + (highest - lowest) * relative_entropy**options.dynatemp_exponent
    candidates.scores /= max(divisor, _MIN_TEMPERATURE)
    if factor := options.smoothing_factor:
        top, curve = candidates.scores[0], options.smoothing_curve
        below = candidates.scores - top
        candidates.rescore(top - factor * below**2 * ((3 - curve) - below * (curve - 1)) / 2)


def _no_candidate_error(logits: Floats) -> CorralError:
    if logits.max() == -math.inf:
        return InvalidRequestError(
            "Every token that may come next is forbidden. "
            "Leave out logit_bias, custom_token_bans or ignore_eos, or loosen the constraint."
        )
    return ModelError("The model gave no usable token: its logits are not numbers.")


def _digest(key: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())


def _entropy(logprobs: Doubles) -> float:
    return abs(float((np.exp(logprobs) * logprobs).sum()))


def _count_to_reach(scores: Doubles, probability: float) -> int:
    """Count how many of the first candidates it takes to reach a cumulative `probability`."""
    sums = np.exp(scores).cumsum()
    return int(sums.searchsorted(probability * sums[-1])) + 1
