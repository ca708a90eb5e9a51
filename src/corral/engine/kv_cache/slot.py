"""Tells why a prompt was not found in the cache: where it left the nearest prefix, and what each had next."""

from dataclasses import dataclass

from corral.core.events import CacheDivergence
from corral.core.vocab import Vocab
from corral.engine.tokens import Tokens, is_inside_image, shared_length

_SHOWN_TOKENS = 16


@dataclass(frozen=True)
class PrefixDivergence:
    shared: int
    cached: Tokens
    """How the prefix went on."""

    @classmethod
    def of(cls, prefix: Tokens, prompt: Tokens, shared: int) -> "PrefixDivergence | None":
        """None if reuse ends for another reason: one of them ends there, or logits are wanted from there on."""
        cached, sent = prefix[shared : shared + _SHOWN_TOKENS], prompt[shared : shared + _SHOWN_TOKENS]
        return cls(shared, cached) if cached and sent and not shared_length(cached, sent) else None

    def told(self, prompt: Tokens, vocab: Vocab) -> CacheDivergence:
        at = self.shared
        before, sent = prompt[max(at - _SHOWN_TOKENS, 0) : at], prompt[at : at + _SHOWN_TOKENS]
        return CacheDivergence(at, _text(before, vocab), _text(self.cached, vocab), _text(sent, vocab))


def _text(tokens: Tokens, vocab: Vocab) -> str:
    pieces = (
        vocab.piece(token) if token >= 0 else b"[image]" * (not at or not is_inside_image(tokens, at))
        for at, token in enumerate(tokens)
    )
    return b"".join(pieces).decode(errors="replace")
