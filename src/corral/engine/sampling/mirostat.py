"""Draws that correct themselves by how likely the earlier picks were."""

import math

import numpy as np

from corral.config.options import Options
from corral.engine.sampling.filters import Candidates

_ZIPF_SAMPLE_TOKENS = 100
# The shape of adaptive-p's peak around its target, as in llama.cpp.
_PEAK_WIDTH, _PEAK_SHARPNESS = 0.3, 10


class StatefulSampler:
    """Its state is one number, kept for each position.

    A draw forgets the states after its own position. So neither a draft's draws nor a rewind leave a trace.
    """

    def __init__(self, options: Options, start: float) -> None:
        self._options = options
        self._states = [(0, start)]

    def draw(self, candidates: Candidates, position: int, vocab_size: int) -> int:
        while self._states[-1][0] > position:
            self._states.pop()
        index, state = self._draw(candidates, self._states[-1][1], vocab_size)
        self._states.append((position + 1, state))
        return index

    def _draw(self, candidates: Candidates, state: float, vocab_size: int) -> tuple[int, float]:
        """The index of the drawn candidate, and the next state."""
        raise NotImplementedError


class Mirostat(StatefulSampler):
    """Its state is the most surprise that a candidate may have, in bits."""

    def __init__(self, options: Options) -> None:
        super().__init__(options, 2 * options.mirostat_tau)

    def _draw(self, candidates: Candidates, state: float, vocab_size: int) -> tuple[int, float]:
        options, most_nats = self._options, state * math.log(2)
        if options.mirostat == 1:
            candidates.keep_first(_zipf_count(candidates, most_nats, vocab_size))
        else:
            candidates.keep_first(np.count_nonzero(candidates.logprobs() >= -most_nats))
        index = candidates.draw(candidates.scores)
        surprise = -float(candidates.logprobs()[index]) / math.log(2)
        return index, state - options.mirostat_eta * (surprise - options.mirostat_tau)


def _zipf_count(candidates: Candidates, most_nats: float, vocab_size: int) -> int:
    """How many candidates give that surprise, if they follow Zipf's law as the first ones do."""
    drops = -np.diff(candidates.scores[:_ZIPF_SAMPLE_TOKENS])
    if not drops.any():
        return len(candidates)
    spacings = np.diff(np.log(np.arange(1, len(drops) + 2)))
    exponent = float(spacings @ drops / (spacings @ spacings))
    excess = exponent - 1 or 1e-9
    scale = excess / -math.expm1(-excess * math.log(vocab_size))
    return int(math.exp(min((math.log(scale) + most_nats) / exponent, math.log(vocab_size + 1))))


class AdaptiveP(StatefulSampler):
    """Its state is the moving average of the picked tokens' probabilities."""

    def __init__(self, options: Options) -> None:
        super().__init__(options, options.adaptive_target)

    def _draw(self, candidates: Candidates, state: float, vocab_size: int) -> tuple[int, float]:
        options, probabilities = self._options, candidates.probabilities()
        aim = min(max(2 * options.adaptive_target - state, 0), 1)
        distances = np.abs(probabilities - aim) / _PEAK_WIDTH
        index = candidates.draw(-_PEAK_SHARPNESS * distances**2 / (1 + distances))
        decay = options.adaptive_decay
        return index, decay * state + (1 - decay) * float(probabilities[index])
