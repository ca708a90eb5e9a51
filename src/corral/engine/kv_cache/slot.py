"""Tells why a prompt was not found in the cache: where it left the nearest prefix, and what each had next."""

import sys
from dataclasses import dataclass, field

from corral.core.events import CacheDivergence
from corral.core.vocab import Vocab
from corral.engine.kv_cache.ops import Checkpoint
from corral.engine.tokens import Tokens, as_tokens, is_inside_image, shared_length


@dataclass(eq=False)
class Slot:
    """What the model's memory holds under one sequence id. It outlives its sequence, as an idle prefix."""

    id: int
    cache_salt: str
    offloadable: bool = False
    """Worth storing when it is evicted, since a lasting sequence has held it."""
    prompt_length: int = 0
    """What the last sequence that held it had to begin with."""
    reply_start: int = 0
    """That sequence's."""
    last_user_boundary: int = 0
    """That sequence's."""
    resumed: int = 0
    """Where that sequence took it up."""
    exact: int = sys.maxsize
    """After a shift, the cells from here on have seen text that is gone. They are never shared or stored."""
    tokens: Tokens = field(default_factory=as_tokens)
    cells: list[int] = field(default_factory=list)
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    """By the number of tokens that each follows."""

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def pinned_checkpoints(self) -> set[int]:
        """The checkpoints that a conversation comes back to.

        The first is after the system prompt. The next turn leaves at one of the prompt's last two, or in the
        reply; the next user message may leave at the anchor.
        """
        lengths = sorted(self.checkpoints)
        in_prompt = [length for length in lengths if length <= self.reply_start]
        return {
            *lengths[:1],
            *in_prompt[-2:],
            *lengths[-1:],
            *{self.last_user_boundary}.intersection(lengths),
        }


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
