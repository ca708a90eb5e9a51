"""Guesses at the next tokens, computed with the real one. A guess stays only where the sampler picks it."""
