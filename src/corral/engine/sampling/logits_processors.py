"""Samplers that edit a whole row of logits in place, so that they can run before anything is sorted."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corral.config.options import Options
from corral.core.vocab import Vocab, tokens_containing
from corral.engine.sampling.filters import Ids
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


# MERGED: DRY ("don't repeat yourself"): a penalty that grows with the length of the repeat that a token would extend.


# The penalty stops growing this many tokens past the allowed length, which bounds the work for each token.
_GROWTH_TOKENS = 64
_HEAVIEST = 1e30
_LONGEST_BREAKER_TOKENS = 20


class Breakers:
    """The texts at which a repeat ends."""

    def __init__(self, texts: Iterable[str], vocab: Vocab) -> None:
        self._vocab = vocab
        self._texts = [text.encode() for text in texts if text]
        self.within = np.zeros(vocab.size, np.bool_)
        """For each token, whether it holds one."""
        for text in self._texts:
            self.within[tokens_containing(vocab, text.decode())] = True

    def ends_in(self, tokens: Tokens, index: int) -> bool:
        start = max(index - _LONGEST_BREAKER_TOKENS, 0)
        pieces = [self._vocab.piece(token) for token in tokens[start : index + 1] if token >= 0]
        text = b"".join(pieces)
        return any(breaker in text[1 - len(breaker) - len(pieces[-1]) :] for breaker in self._texts)


class Dry(LogitsProcessor):
    def __init__(self, options: Options, breakers: Breakers | None) -> None:
        self._options, self._breakers = options, breakers

    def apply(self, row: Row, tokens: Tokens, prompt_length: int) -> None:
        options = self._options
        window = tokens[-options.dry_penalty_last_n :] if options.dry_penalty_last_n > 0 else tokens
        ids, lengths = np.array(window), self._repeat_lengths(window)
        repeats = ((lengths >= options.dry_allowed_length) & (ids >= 0))[1:].nonzero()[0] + 1
        if self._breakers:
            repeats = repeats[~self._breakers.within[ids[repeats]]]
        # A token pays once, for its longest repeat: of several assignments to one index, the last holds.
        repeats = repeats[lengths[repeats].argsort()]
        growth = options.dry_base ** (lengths[repeats] - options.dry_allowed_length)
        row[ids[repeats]] -= np.minimum(options.dry_multiplier * growth, _HEAVIEST)

    def _repeat_lengths(self, window: Tokens) -> Ids:
        """For each index, how many of the tokens before it are the same as the window's last ones."""
        ids, lengths = np.array(window), np.zeros(len(window), np.intp)
        matching = np.arange(len(window))
        for length in range(1, min(self._options.dry_allowed_length + _GROWTH_TOKENS, len(window))):
            matching = matching[matching >= length]
            matching = matching[ids[matching - length] == window[-length]]
            if not len(matching) or window[-length] < 0:
                break
            if self._breakers and self._breakers.ends_in(window, len(window) - length):
                break
            lengths[matching] = length
        return lengths
