"""Picks a token from a row of logits. Nothing here loops over the vocabulary, and nothing keeps state."""

import hashlib
import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from corral.core.errors import ModelError
from corral.core.options import Options
from corral.engine.tokens import Tokens
from corral.llama.context import Floats

Ids = NDArray[np.intp]
Doubles = NDArray[np.float64]

# Larger than any vocabulary. RandomState, since NumPy never changes its streams.
_NOISE_BITS = 20
_NOISE: Floats = np.random.RandomState(0).gumbel(size=2**_NOISE_BITS).astype(np.float32)
_LOWEST = float(np.finfo(np.float32).min)


class Sampler:
    """In llama.cpp's order: bias, penalties, top-k, typical, top-p, min-p, temperature, and the draw."""

    def __init__(self, options: Options, seed: int, stream: int, banned: Collection[int]) -> None:
        """Samplers with one `seed` draw independently if their `stream` differs."""
        self._options = options
        self._key = f"{seed} {stream} ".encode()
        # Finite, so that a large bias cannot overflow float32.
        bias = {token: min(max(value, -1e30), 1e30) for token, value in options.logit_bias.items()}
        bias |= dict.fromkeys(banned, -math.inf)
        self._biased = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)

    def pick(self, logits: Floats, tokens: Tokens, prompt_length: int) -> int:
        """The token after `tokens`. Overwrites `logits`."""
        options = self._options
        if len(self._biased):
            logits[self._biased] += self._bias
        self._penalise(logits, tokens, prompt_length)
        if options.temperature == 0:
            ids = logits.argmax(0, keepdims=True)
        else:
            ids = likeliest(logits, options.top_k if options.top_k > 0 else len(logits))
        scores = logits.take(ids).astype(np.float64)
        if not (len(ids) and math.isfinite(scores[0])):
            raise ModelError(
                "The model gave no usable token: its logits are not numbers, or all are forbidden."
            )
        if len(ids) > 1:
            ids, scores = self._truncate(ids, scores - scores[0])
        if len(ids) == 1:
            return int(ids[0])
        # The Gumbel-max trick. Unlike a draw from the cumulative sum, it is not upset when rounding swaps two
        # other tokens' ranks, so a seed gives the same reply in far more batch shapes.
        noise = _gumbel(self._key + (len(tokens) - prompt_length).to_bytes(8), ids)
        return int(ids[(scores + options.temperature * noise).argmax()])

    def _penalise(self, logits: Floats, tokens: Tokens, prompt_length: int) -> None:
        options = self._options
        if options.repeat_penalty != 1 and options.repeat_last_n:
            recent = np.unique(tokens if options.repeat_last_n < 0 else tokens[-options.repeat_last_n :])
            values = logits[recent]
            logits[recent] = np.where(
                values > 0, values / options.repeat_penalty, values * options.repeat_penalty
            )
        if (options.frequency_penalty or options.presence_penalty) and len(tokens) > prompt_length:
            seen, counts = np.unique(tokens[prompt_length:], return_counts=True)
            logits[seen] -= counts * options.frequency_penalty + options.presence_penalty

    def _truncate(self, ids: Ids, scores: Doubles) -> tuple[Ids, Doubles]:
        """The candidates come, and stay, likeliest first."""
        options = self._options
        if options.typical_p < 1:
            logprobs = scores - np.log(np.exp(scores).sum())
            entropy = -(np.exp(logprobs) * logprobs).sum()
            order = np.abs(logprobs + entropy).argsort()
            keep = np.sort(order[: _holding(scores[order], options.typical_p)])
            ids, scores = ids[keep], scores[keep]
        count = _holding(scores, options.top_p) if options.top_p < 1 else len(ids)
        if options.min_p > 0:
            count = int((scores[:count] >= scores[0] + math.log(options.min_p)).sum())
        return ids[:count], scores[:count]


def likeliest(logits: Floats, count: int) -> Ids:
    """The ids of up to `count` of the highest logits, highest first; none if any logit is not a number."""
    groups = min(8 * count, len(logits))
    # The count-th highest of the groups' maxima is a floor that few logits pass: far quicker than a partition.
    maxima = np.maximum.reduce(logits[: len(logits) // groups * groups].reshape(-1, groups))
    maxima.sort()
    floor = math.nan if math.isnan(maxima[-1]) else max(float(maxima[-min(count, groups)]), _LOWEST)
    ids = (logits >= floor).nonzero()[0]
    return ids.take(logits.take(ids).argsort()[: -count - 1 : -1])


def _holding(scores: Doubles, probability: float) -> int:
    """How many of the first candidates it takes to hold `probability`."""
    sums = np.exp(scores).cumsum()
    return int(sums.searchsorted(probability * sums[-1])) + 1


def _gumbel(key: bytes, ids: Ids) -> Floats:
    """Noise that depends only on the key and each token's id: the key picks a way through a table of it."""
    digest = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())
    stride, start = digest >> (64 - _NOISE_BITS) | 1, digest & (len(_NOISE) - 1)
    return _NOISE.take((ids * stride + start) & (len(_NOISE) - 1))
