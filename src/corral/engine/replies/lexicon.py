"""Finds tokens by their text, with one search through the whole vocabulary."""

import re
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from corral.core.vocab import Vocab

# No text that was decoded holds a lone surrogate, so no match spans two tokens.
_BETWEEN = "\ud800"


def tokens_containing(vocab: Vocab, text: str, *, any_case: bool = False) -> NDArray[np.intp]:
    """The tokens whose text holds `text`; some more than once."""
    whole, ends = _joined(vocab, any_case)
    matches = re.finditer(re.escape(text.casefold() if any_case else text), whole)
    return ends.searchsorted([match.start() for match in matches], "right")


@lru_cache(maxsize=2)
def _joined(vocab: Vocab, any_case: bool) -> tuple[str, NDArray[np.intp]]:
    texts = [vocab.piece(token).decode(errors="replace") for token in range(vocab.size)]
    if any_case:
        texts = [text.casefold() for text in texts]
    return _BETWEEN.join(texts), np.cumsum([len(text) + 1 for text in texts])
