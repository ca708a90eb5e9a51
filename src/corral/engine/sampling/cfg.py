"""A negative prompt: a second sequence that gets the same reply, and whose logits the reply is steered away from."""

import numpy as np

from corral.config.options import Options
from corral.core.types import Floats
from corral.core.vocab import Vocab
from corral.engine.sequence import Sequence
from corral.engine.tokens import Tokens


class Guidance:
    """The planner takes the two as unrelated, so their logits may come in different steps."""

    def __init__(self, sequence: Sequence, options: Options) -> None:
        self.sequence = sequence
        self._prompt_length = len(sequence.tokens)
        self._scale = options.guidance_scale
        self._normalises = options.formulas != "koboldcpp"
        self._main: Floats | None = None
        self._negative: Floats | None = None

    def pair(self, sequence: Sequence, logits: Floats) -> tuple[Floats, Floats] | None:
        """Take either sequence's logits for the next token. Once both are in, gives the main ones and the guided."""
        if sequence is self.sequence:
            self._negative = logits.copy()
        else:
            self._main = logits.copy()
        main, negative = self._main, self._negative
        if main is None or negative is None:
            return None
        self._main = self._negative = None
        return main, self._guided(
            *(_normalised(row) if self._normalises else row for row in (main, negative))
        )

    def _guided(self, main: Floats, negative: Floats) -> Floats:
        # A model may itself forbid a token, and infinities do not subtract.
        with np.errstate(invalid="ignore"):
            guided = negative + np.float32(self._scale) * (main - negative)
        return np.where(np.isinf(main) | np.isinf(negative), main, guided)

    def follow(self, reply: Tokens) -> None:
        self.sequence.tokens[self._prompt_length :] = reply


def negative_opening(options: Options, vocab: Vocab) -> list[int]:
    """The negative prompt's tokens. In KoboldCpp a line break and the whole prompt follow them."""
    text = options.negative_prompt + "\n" * (options.formulas == "koboldcpp")
    tokens = vocab.encode(text, parse_special=True)
    return vocab.opening_for(tokens) + tokens


def _normalised(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
