"""Samplers that edit a whole row of logits in place, so that they can run before anything is sorted."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corral.core.options import Options
from corral.engine.tokens import Tokens

Row = NDArray[np.floating[Any]]
"""By token id."""


class LogitsProcessor:
    def apply(self, row: Row, tokens: Tokens, prompt_length: int) -> None:
        """A negative one of `tokens` is a cell of an image."""
        raise NotImplementedError


class Penalties(LogitsProcessor):
    def __init__(self, options: Options) -> None:
        self._options = options
        span = options.repeat_last_n or {"llama.cpp": 0, "koboldcpp": 1, "koboldai": -1}[options.formulas]
        self._recent_presence = options.presence_penalty if options.formulas == "koboldcpp" else 0
        self._presence = options.presence_penalty - self._recent_presence
        self._span = span if options.repeat_penalty != 1 or self._recent_presence else 0

    def __bool__(self) -> bool:
        return bool(self._span or self._presence or self._options.frequency_penalty)

    def apply(self, row: Row, tokens: Tokens, prompt_length: int) -> None:
        if self._span and tokens:
            span = len(tokens) if self._span < 0 else self._span
            # Newest first, so each token's first index is its age.
            recent, ages = np.unique(np.array(tokens[-span:])[::-1], return_index=True)
            recent, factors = recent[recent >= 0], self._factors(ages[recent >= 0], span)
            values = row[recent]
            row[recent] = np.where(values > 0, values / factors, values * factors) - self._recent_presence
        frequency = self._options.frequency_penalty
        if (frequency or self._presence) and len(tokens) > prompt_length:
            seen, counts = np.unique(tokens[prompt_length:], return_counts=True)
            row[seen] -= counts * frequency + self._presence

    def _factors(self, ages: NDArray[np.intp], span: int) -> float | Row:
        penalty, slope = self._options.repeat_penalty, self._options.repeat_slope
        if self._options.formulas == "koboldai" and slope and span > 1:
            newness = 1 - ages * (2 / (span - 1))
            ramp: Row = slope * newness / (1 - np.abs(newness) + slope * np.abs(newness))
            return 1 + (penalty - 1) * (ramp + 1) / 2
        if 0 < slope < 1 < penalty:
            return np.where(ages < span // 2, penalty, 1 + (penalty - 1) * slope)
        return penalty


class TopNSigma(LogitsProcessor):
    def __init__(self, sigmas: float) -> None:
        self._sigmas = sigmas

    def apply(self, row: Row, tokens: Tokens, prompt_length: int) -> None:
        allowed = row[row > -math.inf]
        if len(allowed) > 1:
            floor = float(allowed.max()) - self._sigmas * float(allowed.std(dtype=np.float64))
            np.putmask(row, row < np.float64(floor), -math.inf)
