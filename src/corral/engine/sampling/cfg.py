"""Classifier-free guidance (CFG): steers a reply away from what a negative prompt would lead to.

The negative prompt is a second sequence, which is given the same reply tokens as the main one.
"""

import numpy as np

from corral.config.options import Options
from corral.core.types import Floats
from corral.core.vocab import Vocab
from corral.engine.sequence import Sequence
from corral.engine.tokens import Tokens


class Guidance:
    """Owns one reply's negative sequence, and mixes its logits with the main sequence's.

    The scheduler treats the two sequences as unrelated, so their logits may arrive in different steps.
    """

    def __init__(self, sequence: Sequence, options: Options) -> None:
        self.sequence = sequence
        self._prompt_length = len(sequence.tokens)
        self._scale = options.guidance_scale
        self._mixes_logprobs = options.formula_rules.guidance_mixes_logprobs
        self._main: Floats | None = None
        self._negative: Floats | None = None

    def pair(self, sequence: Sequence, logits: Floats) -> tuple[Floats, Floats] | None:
        """Store either sequence's logits. Once both are in, return the main logits and the guided ones."""
        if sequence is self.sequence:
            self._negative = logits.copy()
        else:
            self._main = logits.copy()
        main, negative = self._main, self._negative
        if main is None or negative is None:
            return None
        self._main = self._negative = None
        return main, self._mix(main, negative)

    def follow(self, reply: Tokens) -> None:
        """Make the negative sequence end in `reply`, whether the reply has grown or was rewound."""
        self.sequence.tokens[self._prompt_length :] = reply

    def _mix(self, main: Floats, negative: Floats) -> Floats:
        if self._mixes_logprobs:
            main, negative = _log_softmax(main), _log_softmax(negative)
        # A model may itself forbid a token, and infinities do not subtract.
        with np.errstate(invalid="ignore"):
            guided = negative + np.float32(self._scale) * (main - negative)
        return np.where(np.isinf(main) | np.isinf(negative), main, guided)


def tokenize_negative_prompt(options: Options, vocab: Vocab) -> list[int]:
    """Return the negative prompt's tokens, which end in a line break if the whole prompt is to follow them."""
    separator = "\n" if options.formula_rules.negative_prompt_repeats_prompt else ""
    tokens = vocab.encode(options.negative_prompt + separator, parse_special=True)
    return vocab.missing_bos(tokens) + tokens


def _log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
