"""The candidates for the next token, and the filters that drop or rescore them: top-k, top-p and their kin.

A filter goes by probabilities alone. `config/options.py` says what each one does, and `sampler.build_chain` puts
them in order. The candidates may be the whole vocabulary, so they are in no order of probability.
"""

import hashlib
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from corral.config.options import Options
from corral.core.sampling import NOISE, NOISE_BITS, Noise
from corral.core.types import Floats

Ids = NDArray[np.intp]
Flags = NDArray[np.bool_]
Doubles = NDArray[np.float64]
Filter = Callable[["Candidates", Options], None]
"""A step of the sampler chain that edits the candidates in place. It is always given at least two."""

MIN_TEMPERATURE = 1e-9
"""This temperature is as good as greedy, and no logit overflows when divided by it."""

_LOWEST = float(np.finfo(np.float32).min)
# Up to this many candidates are sorted. More are first divided into this many buckets.
_FEW_CANDIDATES = 1024
# The curvature among the tokens below this share of the highest probability adds up to at most twice that share.
_FLAT_TAIL = 1e-6


class Candidates:
    """The tokens that may still be picked at one position, with their scores, in the order of their ids.

    Filters leave at least one. Of two equal scores, the lower id counts as likelier. All randomness comes from `key`.
    """

    __slots__ = ("_key", "ids", "scores")

    def __init__(self, logits: Floats, ids: Ids, key: bytes) -> None:
        self._key, self.ids = key, ids
        self.scores: Doubles = logits.take(ids).astype(np.float64)

    def __len__(self) -> int:
        return len(self.ids)

    def logprobs(self) -> Doubles:
        shifted: Doubles = self.scores - self.scores.max()
        return shifted - math.log(np.exp(shifted).sum())

    def probabilities(self) -> Doubles:
        weights: Doubles = np.exp(self.scores - self.scores.max())
        return weights / float(weights.sum())

    def keep(self, which: Flags) -> None:
        """Keep the candidates that are flagged, or else the likeliest one."""
        kept = which.nonzero()[0] if which.any() else [self.scores.argmax()]
        self.ids, self.scores = self.ids.take(kept), self.scores.take(kept)

    def keep_likeliest(self, count: int) -> None:
        """Keep the `count` likeliest candidates, but at least one."""
        if (count := max(count, 1)) < len(self):
            floor = np.partition(self.scores, -count)[-count]
            which = self.scores > floor
            which[(self.scores == floor).nonzero()[0][: count - np.count_nonzero(which)]] = True
            self.keep(which)

    def rescore(self, scores: Doubles) -> None:
        """Replace the scores. Candidates that now score minus infinity are dropped."""
        self.scores = scores
        self.keep(scores > -np.inf)

    def draw(self, scores: Doubles) -> int:
        """Draw a candidate by the softmax of `scores`, and return its index.

        This is the Gumbel-max trick. Unlike a draw from the cumulative sum, it is not upset when rounding swaps two
        other tokens' ranks, so a seed gives the same reply in far more batch shapes.
        """
        if len(scores) == 1:
            return 0
        noise = noise_of(self._key)
        entries = (self.ids * noise.stride + noise.start) & len(NOISE) - 1
        return int((scores - scores.max() + NOISE.take(entries)).argmax())

    def flip_coin(self, probability: float) -> bool:
        """Return True with this probability, independently of the draw."""
        return _digest(self._key + b"coin") < probability * 2**64


def noise_of(key: bytes) -> Noise:
    """Return the noise that a key picks. A token's then depends only on the key and its id."""
    digest = _digest(key)
    return Noise(start=digest & len(NOISE) - 1, stride=digest >> (64 - NOISE_BITS) | 1)


def likeliest(logits: Floats, count: int) -> Ids:
    """Return, in rising order, the ids of the `count` highest logits, or fewer if the others are forbidden or NaN."""
    groups, floor = 8 * count, _LOWEST
    if groups < len(logits):
        # The count-th highest of the groups' maxima is a floor that few logits pass: far quicker than a partition.
        maxima = np.maximum.reduce(logits[: len(logits) // groups * groups].reshape(-1, groups))
        floor = max(float(np.partition(maxima, -count)[-count]), _LOWEST)
    candidates = Candidates(logits, (logits >= floor).nonzero()[0], b"")
    candidates.keep_likeliest(count)
    return candidates.ids


def top_k(candidates: Candidates, options: Options) -> None:
    candidates.keep_likeliest(options.top_k)


def top_a(candidates: Candidates, options: Options) -> None:
    probabilities = candidates.probabilities()
    candidates.keep(probabilities >= options.top_a * probabilities.max() ** 2)


def tail_free(candidates: Candidates, options: Options) -> None:
    probabilities = candidates.probabilities()
    if len(candidates) > _FEW_CANDIDATES:
        head = probabilities[probabilities >= _FLAT_TAIL * probabilities.max()]
        probabilities = np.append(head, np.zeros(min(len(candidates) - len(head), 2)))
    if len(candidates) > 2:
        curvature = np.abs(np.diff(np.sort(probabilities)[::-1], 2))
        total = curvature.sum()
        shares = curvature / total if total > 1e-6 else np.full(len(curvature), 1 / len(curvature))
        count = int(shares.cumsum().searchsorted(options.tfs, "right"))
        if options.formula_rules.tfs_keeps_one_more:
            candidates.keep_likeliest(count + 1)
        elif max(count, 1) < len(shares):
            candidates.keep_likeliest(count)


def typical_p(candidates: Candidates, options: Options) -> None:
    logprobs = candidates.logprobs()
    candidates.keep(
        _first_to_reach(np.abs(logprobs + _entropy(logprobs)), np.exp(logprobs), options.typical_p)
    )


def top_p(candidates: Candidates, options: Options) -> None:
    drops = candidates.scores.max() - candidates.scores
    candidates.keep(_first_to_reach(drops, np.exp(-drops), options.top_p))


def min_p(candidates: Candidates, options: Options) -> None:
    candidates.keep(candidates.scores >= candidates.scores.max() + math.log(options.min_p))


def xtc(candidates: Candidates, options: Options) -> None:
    """XTC ("exclude top choices"): sometimes drop all but the least likely candidate above the threshold."""
    if candidates.flip_coin(options.xtc_probability):
        kept = candidates.probabilities() < options.xtc_threshold
        if len(above := (~kept).nonzero()[0][::-1]):
            kept[above[candidates.scores[above].argmin()]] = True
        candidates.keep(kept)


def temperature(candidates: Candidates, options: Options) -> None:
    """Divide the scores by the temperature, which may be dynamic, and then apply smoothing."""
    divisor = options.temperature
    if options.dynatemp_range:
        lowest, highest = max(divisor - options.dynatemp_range, 0), divisor + options.dynatemp_range
        relative_entropy = min(_entropy(candidates.logprobs()) / math.log(len(candidates)), 1)
        divisor = lowest + (highest - lowest) * relative_entropy**options.dynatemp_exponent
    candidates.scores /= max(divisor, MIN_TEMPERATURE)
    if factor := options.smoothing_factor:
        top, curve = candidates.scores.max(), options.smoothing_curve
        below = candidates.scores - top
        candidates.rescore(top - factor * below**2 * ((3 - curve) - below * (curve - 1)) / 2)


def _digest(key: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())


def _entropy(logprobs: Doubles) -> float:
    return abs(float((np.exp(logprobs) * logprobs).sum()))


def _first_to_reach(keys: Doubles, weights: Doubles, share: float) -> Flags:
    """Flag the entries with the lowest keys, none negative, that it takes to reach this share of all the weight."""
    missing, which, undecided = share * weights.sum(), np.zeros(len(keys), np.bool_), np.arange(len(keys))
    if len(keys) > _FEW_CANDIDATES:
        # Only the bucket in which the share is reached needs an order. The buckets widen with the key.
        buckets = (_FEW_CANDIDATES - _FEW_CANDIDATES / (1 + keys / 8)).astype(np.intp)
        sums = np.bincount(buckets, weights).cumsum()
        edge = max(int(sums[:-1].searchsorted(missing)), buckets.min())
        which, undecided = buckets < edge, (buckets == edge).nonzero()[0]
        missing -= sums[edge - 1] if edge else 0
    order = undecided[keys[undecided].argsort(kind="stable")]
    which[order[: weights[order].cumsum().searchsorted(missing) + 1]] = True
    return which
