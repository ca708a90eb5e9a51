"""Samplers that drop or rescore candidates by their probabilities alone. Each is given at least two."""

import math
from collections.abc import Callable

import numpy as np

from corral.core.options import Options
from corral.core.options.order import Stage
from corral.engine.sampling.candidates import Candidates, Doubles
from corral.llama.context import Floats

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
