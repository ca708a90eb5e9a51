"""Logits processors: the steps of the sampler chain that edit logits in place, by token id.

They need no sorted candidates, so they can run on the whole row. `sampler.build_chain` puts them in order.
"""

import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corral.config.options import FORBIDDING_BIAS, Options
from corral.core.vocab import Vocab, tokens_containing
from corral.engine.output.parser import OutputParser
from corral.engine.tokens import Tokens

Logits = NDArray[np.floating[Any]]
"""One score for each token id: the model's float32 row, or float64 scores if a filter came earlier."""

# DRY's penalty stops growing this many tokens past the allowed length, which bounds the work for each token.
_DRY_GROWTH_TOKENS = 64
_DRY_MAX_PENALTY = 1e30
_LONGEST_BREAKER_TOKENS = 20


class LogitsProcessor:
    """The interface of everything that edits a reply's logits before the draw."""

    applies_to_drafts = True
    """False for a mask that goes by the reply's state, which does not advance over draft tokens."""

    def apply(self, logits: Logits, tokens: Tokens, prompt_length: int) -> None:
        """Edit in place the logits of the token that follows `tokens`.

        `tokens` holds the prompt and the reply so far. A negative entry is a cell of an image.
        """
        raise NotImplementedError


class ParserMask(LogitsProcessor):
    """Forbids the tokens that the output parser does not allow next. Structured output is enforced here."""

    applies_to_drafts = False

    def __init__(self, parser: OutputParser) -> None:
        self._parser = parser

    def apply(self, logits: Logits, tokens: Tokens, prompt_length: int) -> None:
        self._parser.mask(logits)


class MinTokens(LogitsProcessor):
    """Forbids the tokens that end a reply until the reply has `min_tokens` tokens."""

    applies_to_drafts = False

    def __init__(self, options: Options, end_tokens: Collection[int], parser: OutputParser) -> None:
        self._min_tokens, self._parser = options.min_tokens, parser
        self._ids = np.array([*end_tokens, *options.stop_token_ids], np.intp)

    def apply(self, logits: Logits, tokens: Tokens, prompt_length: int) -> None:
        # A constraint decides for itself where the reply may end.
        if len(tokens) - prompt_length < self._min_tokens and not self._parser.constraint:
            logits[self._ids] = -math.inf


class LogitBias(LogitsProcessor):
    """Adds `logit_bias`, and forbids `custom_token_bans` and the `banned` tokens whatever their bias."""

    def __init__(self, options: Options, banned: Collection[int]) -> None:
        # A large bias is capped, so that it cannot overflow float32.
        bias = {
            token: -math.inf if value <= FORBIDDING_BIAS else min(value, -FORBIDDING_BIAS)
            for token, value in options.logit_bias.items()
        }
        bias |= dict.fromkeys((*banned, *options.custom_token_bans), -math.inf)
        self._ids = np.array(list(bias), np.intp)
        self._bias = np.array(list(bias.values()), np.float32)

    def apply(self, logits: Logits, tokens: Tokens, prompt_length: int) -> None:
        logits[self._ids] += self._bias


class Penalties(LogitsProcessor):
    """The repeat penalty over recent tokens, and the frequency and presence penalties over the reply."""

    def __init__(self, options: Options) -> None:
        self._options, self._rules = options, options.formula_rules
        last_n = options.repeat_last_n or self._rules.zero_repeat_last_n_means
        self._recent_presence = options.presence_penalty if self._rules.presence_covers_recent_tokens else 0
        self._reply_presence = options.presence_penalty - self._recent_presence
        self._last_n = last_n if options.repeat_penalty != 1 or self._recent_presence else 0

    @property
    def enabled(self) -> bool:
        return bool(self._last_n or self._reply_presence or self._options.frequency_penalty)

    def apply(self, logits: Logits, tokens: Tokens, prompt_length: int) -> None:
        if self._last_n and tokens:
            last_n = len(tokens) if self._last_n < 0 else self._last_n
            # The tokens are reversed, so the first index of each one is its age.
            recent, ages = np.unique(np.array(tokens[-last_n:])[::-1], return_index=True)
            recent, factors = recent[recent >= 0], self._factors(ages[recent >= 0], last_n)
            values = logits[recent]
            logits[recent] = np.where(values > 0, values / factors, values * factors) - self._recent_presence
        frequency = self._options.frequency_penalty
        if (frequency or self._reply_presence) and len(tokens) > prompt_length:
            seen, counts = np.unique(tokens[prompt_length:], return_counts=True)
            logits[seen] -= counts * frequency + self._reply_presence

    def _factors(self, ages: NDArray[np.intp], last_n: int) -> float | NDArray[np.floating[Any]]:
        """Return the repeat penalty for tokens of these ages, as `repeat_slope` shapes it."""
        penalty, slope = self._options.repeat_penalty, self._options.repeat_slope
        if self._rules.repeat_slope_is_curve and slope and last_n > 1:
            newness = 1 - ages * (2 / (last_n - 1))
            ramp: NDArray[np.floating[Any]] = (
                slope * newness / (1 - np.abs(newness) + slope * np.abs(newness))
            )
            return 1 + (penalty - 1) * (ramp + 1) / 2
        if 0 < slope < 1 < penalty:
            return np.where(ages < last_n // 2, penalty, 1 + (penalty - 1) * slope)
        return penalty


class TopNSigma(LogitsProcessor):
    """Forbids the tokens whose logit is more than `sigmas` standard deviations below the highest."""

    def __init__(self, sigmas: float) -> None:
        self._sigmas = sigmas

    def apply(self, logits: Logits, tokens: Tokens, prompt_length: int) -> None:
        allowed = logits[logits > -math.inf]
        if len(allowed) > 1:
            floor = float(allowed.max()) - self._sigmas * float(allowed.std(dtype=np.float64))
            np.putmask(logits, logits < np.float64(floor), -math.inf)


class SequenceBreakers:
    """The texts at which a repeat ends for DRY. The replies of a request share one instance."""

    def __init__(self, texts: Iterable[str], vocab: Vocab) -> None:
        self._vocab = vocab
        self._texts = [text.encode() for text in texts if text]
        self.in_token = np.zeros(vocab.size, np.bool_)
        """For each token id, whether the token's text contains a breaker."""
        for text in self._texts:
            self.in_token[tokens_containing(vocab, text.decode())] = True

    def ends_in(self, tokens: Tokens, index: int) -> bool:
        """Return whether a breaker ends in the token at `index`. It may begin in an earlier token."""
        start = max(index - _LONGEST_BREAKER_TOKENS, 0)
        pieces = [self._vocab.piece(token) for token in tokens[start : index + 1] if token >= 0]
        text = b"".join(pieces)
        return any(breaker in text[1 - len(breaker) - len(pieces[-1]) :] for breaker in self._texts)


class Dry(LogitsProcessor):
    """DRY ("don't repeat yourself"): a penalty that grows with the length of the repeat that a token extends."""

    def __init__(self, options: Options, breakers: SequenceBreakers | None) -> None:
        self._options, self._breakers = options, breakers

    @property
    def enabled(self) -> bool:
        options = self._options
        looks_back = options.dry_penalty_last_n != 0 or options.formula_rules.zero_dry_last_n_means_all
        return options.dry_multiplier > 0 and options.dry_base >= 1 and looks_back

    def apply(self, logits: Logits, tokens: Tokens, prompt_length: int) -> None:
        options = self._options
        recent = tokens[-options.dry_penalty_last_n :] if options.dry_penalty_last_n > 0 else tokens
        ids, lengths = np.array(recent), self._repeat_lengths(recent)
        repeats = ((lengths >= options.dry_allowed_length) & (ids >= 0))[1:].nonzero()[0] + 1
        if self._breakers:
            repeats = repeats[~self._breakers.in_token[ids[repeats]]]
        # A token is penalized once, for its longest repeat: of several assignments to one index, the last holds.
        repeats = repeats[lengths[repeats].argsort()]
        growth = options.dry_base ** (lengths[repeats] - options.dry_allowed_length)
        logits[ids[repeats]] -= np.minimum(options.dry_multiplier * growth, _DRY_MAX_PENALTY)

    def _repeat_lengths(self, recent: Tokens) -> NDArray[np.intp]:
        """For each index, count how many of the tokens just before it match the end of `recent`."""
        ids, lengths = np.array(recent), np.zeros(len(recent), np.intp)
        matching = np.arange(len(recent))
        for length in range(1, min(self._options.dry_allowed_length + _DRY_GROWTH_TOKENS, len(recent))):
            matching = matching[matching >= length]
            matching = matching[ids[matching - length] == recent[-length]]
            if not len(matching) or recent[-length] < 0:
                break
            if self._breakers and self._breakers.ends_in(recent, len(recent) - length):
                break
            lengths[matching] = length
        return lengths
