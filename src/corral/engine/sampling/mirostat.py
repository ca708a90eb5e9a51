"""Mirostat and adaptive-p: samplers that replace the final draw, and adjust it by how likely earlier tokens were."""

import math

import numpy as np

from corral.config.options import Options
from corral.engine.sampling.filters import Candidates

# Mirostat 1 estimates the Zipf exponent from this many candidates.
_ZIPF_SAMPLE_TOKENS = 100
# The shape of adaptive-p's peak around its target, as in llama.cpp.
_PEAK_WIDTH, _PEAK_SHARPNESS = 0.3, 10


class StatefulSampler:
    """A final draw with one number of state, which is kept for each position in the reply.

    A draw discards the states after its own position. So neither draft tokens nor a rewind leave a trace.
    """

    def __init__(self, options: Options, start: float) -> None:
        self._options = options
        self._states = [(0, start)]

    def draw(self, candidates: Candidates, position: int, vocab_size: int) -> int:
        """Draw the token at this position in the reply, and return its index among the candidates."""
        while self._states[-1][0] > position:
            self._states.pop()
        index, state = self._draw(candidates, self._states[-1][1], vocab_size)
        self._states.append((position + 1, state))
        return index

    def _draw(self, candidates: Candidates, state: float, vocab_size: int) -> tuple[int, float]:
        """Return the index of the drawn candidate, and the next state."""
        raise NotImplementedError


class Mirostat(StatefulSampler):
    """Holds the surprise near `mirostat_tau`. The state is the most surprise that a candidate may have, in bits."""

    def __init__(self, options: Options) -> None:
        super().__init__(options, 2 * options.mirostat_tau)

    def _draw(self, candidates: Candidates, state: float, vocab_size: int) -> tuple[int, float]:
        options, max_nats = self._options, state * math.log(2)
        if options.mirostat == 1:
            candidates.keep_likeliest(_zipf_count(candidates, max_nats, vocab_size))
        else:
            candidates.keep(candidates.logprobs() >= -max_nats)
        index = candidates.draw(candidates.scores)
        surprise = -float(candidates.logprobs()[index]) / math.log(2)
        return index, state - options.mirostat_eta * (surprise - options.mirostat_tau)


def _zipf_count(candidates: Candidates, max_nats: float, vocab_size: int) -> int:
    """Return the top-k that gives this surprise, if all tokens follow Zipf's law as the likeliest do."""
    count = min(len(candidates), _ZIPF_SAMPLE_TOKENS)
    drops = np.diff(np.sort(np.partition(-candidates.scores, count - 1)[:count]))
    if not drops.any():
        return len(candidates)
    spacings = np.diff(np.log(np.arange(1, len(drops) + 2)))
    exponent = float(spacings @ drops / (spacings @ spacings))
    excess = exponent - 1 or 1e-9
    scale = excess / -math.expm1(-excess * math.log(vocab_size))
    return int(math.exp(min((math.log(scale) + max_nats) / exponent, math.log(vocab_size + 1))))


class AdaptiveP(StatefulSampler):
    """Favors tokens near a target probability. The state is the moving average of the picked tokens' probabilities."""

    def __init__(self, options: Options) -> None:
        super().__init__(options, options.adaptive_target)

    def _draw(self, candidates: Candidates, state: float, vocab_size: int) -> tuple[int, float]:
        options, probabilities = self._options, candidates.probabilities()
        target = min(max(2 * options.adaptive_target - state, 0), 1)
        distances = np.abs(probabilities - target) / _PEAK_WIDTH
        index = candidates.draw(-_PEAK_SHARPNESS * distances**2 / (1 + distances))
        decay = options.adaptive_decay
        return index, decay * state + (1 - decay) * float(probabilities[index])
