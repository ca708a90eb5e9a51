"""Log-probabilities of tokens under a row of logits."""

import numpy as np

from corral.core.events import Logprob
from corral.core.types import Floats
from corral.core.vocab import Vocab
from corral.engine.sampling.filters import likeliest


def compute_logprob(logits: Floats, token: int, alternatives: int, vocab: Vocab) -> Logprob:
    """Return the logprob and the rank of `token`, with that many of the likeliest tokens as alternatives."""
    highest = logits.max()
    log_total = float(highest + np.log(np.exp(logits - highest).sum()))

    def entry(token: int, rank: int, top: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(token, vocab.piece(token), float(logits[token]) - log_total, rank, top)

    ids = likeliest(logits, alternatives).tolist() if alternatives else []
    top = tuple(entry(other, rank) for rank, other in enumerate(ids, 1))
    return entry(token, int((logits > logits[token]).sum()) + 1, top)
