"""Logits processors: the steps of the sampler chain that edit logits in place, by token id.

They run on the whole row. All but one know their edits before there are logits, so those are worked out while the
device computes, and applied by the native kernel. `sampler.build_chain` puts them in order.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from corral.config.options import FORBIDDING_BIAS, Options
from corral.core.sampling import Edits
from corral.core.vocab import Vocab, tokens_containing
from corral.engine.output.parser import OutputParser
from corral.engine.tokens import Tokens

Logits = NDArray[np.floating[Any]]
"""One score for each token id: the model's float32 row, or float64 scores if a filter came earlier."""

# DRY's penalty stops growing this many tokens past the allowed length, which bounds the work for each token.
_DRY_GROWTH_TOKENS = 64
_DRY_MAX_PENALTY = 1e30
_LONGEST_BREAKER_TOKENS = 20


def make_edits(
    ids: NDArray[np.integer[Any]] | list[int], bias: ArrayLike = -math.inf, factor: ArrayLike = 1
) -> Edits:
    """Make the edits of these tokens, which by default forbid them. Only a token that is forbidden may come twice."""
    edits = np.empty((len(ids), 3))
    edits[:, 0], edits[:, 1], edits[:, 2] = ids, factor, bias
    return edits


def apply_edits(logits: Logits, edits: Edits) -> None:
    ids, factors = edits[:, 0].astype(np.intp), edits[:, 1]
    values = logits[ids]
    logits[ids] = np.where(values > 0, values / factors, values * factors) + edits[:, 2]


def apply_mask(logits: Logits, allowed: bytes) -> None:
    """Forbid every token whose bit is not set."""
    forbidden = np.unpackbits(~np.frombuffer(allowed, np.uint8), count=len(logits), bitorder="little")
    np.putmask(logits, forbidden.view(np.bool_), -np.inf)


class LogitsProcessor:
    """The interface of everything that edits a reply's logits before the draw."""

    def apply(self, logits: Logits, tokens: Tokens, prompt_length: int) -> None:
        """Edit in place the logits of the token that follows `tokens`.

        `tokens` holds the prompt and the reply so far. A negative entry is a cell of an image.
        """
        raise NotImplementedError


class SparseProcessor(LogitsProcessor):
    """A processor that edits single tokens, and need not see the logits to say how."""

    applies_to_drafts = True
    """False for a mask that goes by the reply's state, which does not advance over draft tokens."""

    def edits(self, tokens: Tokens, prompt_length: int) -> Iterator[Edits]:
        """Yield the edits for the token that follows `tokens`."""
        raise NotImplementedError

    def apply(self, logits: Logits, tokens: Tokens, prompt_length: int) -> None:
        for edits in self.edits(tokens, prompt_length):
            apply_edits(logits, edits)


class ParserMask(SparseProcessor):
    """Forbids the single tokens that the output parser does not allow next, while it has no constraint."""

    applies_to_drafts = False

    def __init__(self, parser: OutputParser) -> None:
        self._parser = parser

    def edits(self, tokens: Tokens, prompt_length: int) -> Iterator[Edits]:
        if self._parser.forbidden_tokens and not self._parser.constraint:
            yield make_edits([*self._parser.forbidden_tokens])


class MinTokens(SparseProcessor):
    """Forbids the tokens that end a reply until the reply has `min_tokens` tokens."""

    applies_to_drafts = False

    def __init__(self, options: Options, end_tokens: Collection[int], parser: OutputParser) -> None:
        self._min_tokens, self._parser = options.min_tokens, parser
        self._edits = make_edits([*end_tokens, *options.stop_token_ids])

    def edits(self, tokens: Tokens, prompt_length: int) -> Iterator[Edits]:
        # A constraint decides for itself where the reply may end.
        if len(tokens) - prompt_length < self._min_tokens and not self._parser.constraint:
            yield self._edits


class LogitBias(SparseProcessor):
    """Adds `logit_bias`, and forbids `custom_token_bans` and the `banned` tokens whatever their bias."""

    def __init__(self, options: Options, banned: Collection[int]) -> None:
        # A large bias is capped, so that it cannot overflow float32.
        bias = {
            int(token): -math.inf if value <= FORBIDDING_BIAS else min(value, -FORBIDDING_BIAS)
            for token, value in options.logit_bias.items()
        }
        bias |= dict.fromkeys((*banned, *options.custom_token_bans), -math.inf)
        self._edits = make_edits([*bias], [*bias.values()])

    def edits(self, tokens: Tokens, prompt_length: int) -> Iterator[Edits]:
        yield self._edits


class Penalties(SparseProcessor):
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

    def edits(self, tokens: Tokens, prompt_length: int) -> Iterator[Edits]:
        if self._last_n and tokens:
            last_n = len(tokens) if self._last_n < 0 else self._last_n
            # The tokens are reversed, so the first index of each one is its age.
            recent, ages = np.unique(np.array(tokens[-last_n:])[::-1], return_index=True)
            is_text = recent >= 0
            yield make_edits(recent[is_text], -self._recent_presence, self._factors(ages[is_text], last_n))
        frequency = self._options.frequency_penalty
        if (frequency or self._reply_presence) and len(tokens) > prompt_length:
            seen, counts = np.unique(tokens[prompt_length:], return_counts=True)
            yield make_edits(seen, -(counts * frequency + self._reply_presence))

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


class Dry(SparseProcessor):
    """DRY ("don't repeat yourself"): a penalty that grows with the length of the repeat that a token extends."""

    def __init__(self, options: Options, breakers: SequenceBreakers | None) -> None:
        self._options, self._breakers = options, breakers

    @property
    def enabled(self) -> bool:
        options = self._options
        looks_back = options.dry_penalty_last_n != 0 or options.formula_rules.zero_dry_last_n_means_all
        return options.dry_multiplier > 0 and options.dry_base >= 1 and looks_back

    def edits(self, tokens: Tokens, prompt_length: int) -> Iterator[Edits]:
        options = self._options
        recent = tokens[-options.dry_penalty_last_n :] if options.dry_penalty_last_n > 0 else tokens
        ids, lengths = np.array(recent), self._repeat_lengths(recent)
        repeats = ((lengths >= options.dry_allowed_length) & (ids >= 0))[1:].nonzero()[0] + 1
        if self._breakers:
            repeats = repeats[~self._breakers.in_token[ids[repeats]]]
        # A token is penalized once, for its longest repeat.
        repeats = repeats[lengths[repeats].argsort()[::-1]]
        repeats = repeats[np.unique(ids[repeats], return_index=True)[1]]
        growth = options.dry_base ** (lengths[repeats] - options.dry_allowed_length)
        yield make_edits(ids[repeats], -np.minimum(options.dry_multiplier * growth, _DRY_MAX_PENALTY))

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
