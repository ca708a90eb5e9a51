"""DRY ("don't repeat yourself"): a penalty that grows with the length of the repeat that a token would extend."""

from collections.abc import Iterable

import numpy as np

from corral.core.options import Options
from corral.core.vocab import Vocab
from corral.engine.replies.lexicon import tokens_containing
from corral.engine.sampling.candidates import Ids
from corral.engine.sampling.logits_processors import LogitsProcessor, Row
from corral.engine.tokens import Tokens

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
