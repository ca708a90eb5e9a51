"""Picks a token from a row of logits. Nothing here loops over the vocabulary, and nothing keeps state."""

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

_MASK_64 = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15


class Sampler:
    """In llama.cpp's order: bias, penalties, top-k, typical, top-p, min-p, temperature, and the draw."""

    def __init__(self, options: Options, seed: int, stream: int, banned: Collection[int]) -> None:
        """Samplers with one `seed` draw independently if their `stream` differs."""
        self._options = options
        self._key = int(np.random.SeedSequence([seed & _MASK_64, stream]).generate_state(1, np.uint64)[0])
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
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise ModelError(
                "The model gave no usable token: its logits are not numbers, or all are forbidden."
            )
        if options.temperature == 0 or options.top_k == 1:
            return best
        ids = likeliest(logits, options.top_k) if options.top_k > 0 else np.flatnonzero(logits > -np.inf)
        ids, scores = self._truncate(ids, logits[ids].astype(np.float64) - float(logits[best]))
        # The Gumbel-max trick. Unlike a draw from the cumulative sum, it is not upset when rounding swaps two
        # other tokens' ranks, so a seed gives the same reply in far more batch shapes.
        noise = _gumbel(self._key + (len(tokens) - prompt_length << 32) * _GOLDEN, ids)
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
        options = self._options
        if options.typical_p < 1:
            logprobs = scores - np.log(np.exp(scores).sum())
            entropy = -(np.exp(logprobs) * logprobs).sum()
            keep = _head(np.abs(logprobs + entropy).argsort(), scores, options.typical_p)
            ids, scores = ids[keep], scores[keep]
        if options.top_p < 1:
            keep = _head((-scores).argsort(), scores, options.top_p)
            ids, scores = ids[keep], scores[keep]
        if options.min_p > 0:
            likely = scores >= scores.max() + math.log(options.min_p)
            ids, scores = ids[likely], scores[likely]
        return ids, scores


def likeliest(logits: Floats, count: int) -> Ids:
    """The ids of up to `count` of the highest finite logits, highest first."""
    floor = np.finfo(np.float32).min
    groups = 8 * count
    if len(logits) >= 4 * groups:
        # The count-th highest of the groups' maxima is a floor that few logits pass: far quicker than a partition.
        maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
        maxima.partition(-count)
        floor = max(floor, maxima[-count])
    ids = np.flatnonzero(logits >= floor)
    return ids[(-logits[ids]).argsort(kind="stable")[:count]]


def _head(order: Ids, scores: Doubles, probability: float) -> Ids:
    """The shortest start of `order` that holds `probability`."""
    sums = np.exp(scores[order]).cumsum()
    return order[: int(sums.searchsorted(probability * sums[-1])) + 1]


def _gumbel(key: int, ids: Ids) -> Doubles:
    """Noise that depends only on the key and each token's id: SplitMix64, entered at that id."""
    bits = ids.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64(key & _MASK_64)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    uniform: Doubles = ((bits >> 12) + 0.5) * 2.0**-52
    return -np.log(-np.log(uniform))
