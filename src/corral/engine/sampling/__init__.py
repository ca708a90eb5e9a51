"""Picks a token from a row of logits. Nothing here loops over the vocabulary, and what is off is never called."""

from corral.engine.sampling.filters import likeliest
from corral.engine.sampling.sampler import Sampler

__all__ = ["Sampler", "likeliest"]
