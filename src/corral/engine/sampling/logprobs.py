"""Log-probabilities of tokens under a row of logits."""

import numpy as np

from corral.core.events import Logprob
from corral.core.sampling import Scores
from corral.core.types import Floats
from corral.core.vocab import Vocab
from corral.engine.sampling.filters import likeliest


def compute_logprob(logits: Floats, token: int, alternatives: int, vocab: Vocab) -> Logprob:
    """Return the logprob and the rank of `token`, with that many of the likeliest tokens as alternatives."""
    highest = logits.max()
    log_total = float(highest + np.log(np.exp(logits - highest).sum()))
    ids = likeliest(logits, alternatives).tolist() if alternatives else []
    top = sorted(((other, float(logits[other]) - log_total) for other in ids), key=lambda entry: -entry[1])
    rank = int(np.count_nonzero(logits > logits[token])) + 1
    return as_logprob(token, Scores(float(logits[token]) - log_total, rank, top), vocab)


def as_logprob(token: int, scores: Scores, vocab: Vocab) -> Logprob:
    """Make a token's entry from its scores."""
    top = (
        Logprob(other, vocab.piece(other), value, rank) for rank, (other, value) in enumerate(scores.top, 1)
    )
    return Logprob(token, vocab.piece(token), scores.logprob, scores.rank, tuple(top))
