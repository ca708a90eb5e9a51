"""Explains a cache miss to the user, by where the prompt left the nearest cached prefix."""

from dataclasses import dataclass

from corral.core.events import CacheDivergence
from corral.core.vocab import Vocab
from corral.engine.tokens import Tokens, is_inside_image, shared_length

# The number of tokens that are quoted on each side of a divergence.
_QUOTED_TOKENS = 16


@dataclass(frozen=True)
class PrefixDivergence:
    """The point at which a prompt differs from the nearest cached prefix."""

    shared: int
    """The number of tokens that the two have in common."""
    cached: Tokens
    """The tokens with which the cached prefix goes on."""

    @classmethod
    def of(cls, prefix: Tokens, prompt: Tokens, shared: int) -> "PrefixDivergence | None":
        """Return the divergence after `shared` tokens, or None if reuse ends there for another reason.

        The other reasons are that the prefix or the prompt ends, or that logits are wanted from there on.
        """
        cached, sent = prefix[shared : shared + _QUOTED_TOKENS], prompt[shared : shared + _QUOTED_TOKENS]
        return cls(shared, cached) if cached and sent and not shared_length(cached, sent) else None

    def describe(self, prompt: Tokens, vocab: Vocab) -> CacheDivergence:
        """Quote the text before the divergence, and how the cached prefix and the prompt each go on."""
        at = self.shared
        before, sent = prompt[max(at - _QUOTED_TOKENS, 0) : at], prompt[at : at + _QUOTED_TOKENS]
        return CacheDivergence(at, _quote(before, vocab), _quote(self.cached, vocab), _quote(sent, vocab))


def _quote(tokens: Tokens, vocab: Vocab) -> str:
    """Decode tokens, with one placeholder for each image or part of an image."""
    pieces = []
    for index, token in enumerate(tokens):
        if token >= 0:
            pieces.append(vocab.piece(token))
        elif index == 0 or not is_inside_image(tokens, index):
            pieces.append(b"[image]")
    return b"".join(pieces).decode(errors="replace")
