"""Sampling: picks the next token from a row of logits. Start at `sampler.build_chain`.

No code here sorts the vocabulary or loops over it in Python, and a sampler that is off is never called.
"""

from corral.engine.sampling.sampler import Sampler

__all__ = ["Sampler"]
