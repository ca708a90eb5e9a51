"""Keeps words and phrases out of a reply, whatever their case and however tokens spell them."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from corral.core.errors import InvalidRequestError
from corral.core.events import Logprob
from corral.core.types import Floats
from corral.core.vocab import Vocab, tokens_containing
from corral.engine.output.holdback import HoldbackMatcher

# KoboldCpp's rule: a phrase of one token that is shorter than this bans every token that holds it.
_WORD_BYTES = 12


class Pick(NamedTuple):
    piece: bytes
    """What the token adds to the reply's text."""
    token: int
    logprob: Logprob | None


class Phrases:
    """A request's banned strings."""

    def __init__(self, texts: Iterable[str], vocab: Vocab) -> None:
        texts = [text for text in texts if text]
        self._folded = sorted({text.casefold() for text in texts})
        self._holdback = HoldbackMatcher(self._folded)
        self._vocab = vocab
        tokens: set[int] = set()
        for text in texts:
            if len(named := vocab.encode(text, parse_special=True)) == 1 and named[0] in vocab.controls:
                tokens.add(named[0])
            elif len(text.encode()) < _WORD_BYTES and len(vocab.encode_continuation(text)) == 1:
                # Not the control tokens: to ban "end" is not to ban "<|endoftext|>".
                tokens |= (
                    set(tokens_containing(vocab, text, any_case=True).tolist()) - vocab.controls - vocab.ends
                )
        self.tokens = np.array(list(tokens), np.intp)
        """Those that need not be tried at all."""

    def unnamed(self, tokens: Iterable[int]) -> frozenset[int]:
        """Those whose whole text is no phrase."""
        return frozenset(token for token in tokens if self._vocab.name(token).casefold() not in self._folded)

    def occur_in(self, text: str) -> bool:
        return any(phrase in text for phrase in self._folded)

    def opening(self, text: str) -> str:
        """The longest end of `text` that a phrase starts with."""
        return text[self._holdback.partial_start(text) :]


class BannedStrings:
    """Holds back one reply's last tokens for as long as they may be the start of a phrase."""

    def __init__(self, phrases: Phrases, markers: Iterable[int] = ()) -> None:
        """`markers` are no words of the reply: to ban "think" is not to ban "</think>"."""
        self._phrases = phrases
        self._spared = phrases.unnamed(markers)
        self._forbidden = np.setdiff1d(phrases.tokens, np.array([*self._spared], np.intp))
        self._held: list[Pick] = []
        self._released = 0
        self._before = ""
        """The end of the released text that starts a phrase. It led nowhere, but after a rewind it may."""
        self._tried: dict[int, list[int]] = {}
        """By position in the reply, the tokens that began a phrase there."""

    def mask(self, logits: Floats) -> None:
        logits[self._forbidden] = -np.inf
        logits[self._tried.get(self._released + len(self._held), [])] = -np.inf
        if logits.max() == -np.inf:
            raise InvalidRequestError(
                "banned_strings forbids every token that may come next. Ban less, or loosen the constraint."
            )

    def hold(self, pick: Pick) -> int:
        """If this completes a phrase: how many tokens to take back, up to the first of it that is still held."""
        held = self._held
        held.append(pick)
        if not self._phrases.occur_in(self._before + self._folded(held)):
            return 0
        start = next(
            (at for at in reversed(range(len(held))) if self._phrases.occur_in(self._folded(held[at:]))), 0
        )
        position, count = self._released + start, len(held) - start
        self._tried = {at: tokens for at, tokens in self._tried.items() if self._released <= at <= position}
        self._tried.setdefault(position, []).append(held[start].token)
        del held[start:]
        return count

    def release(self, *, everything: bool = False) -> list[Pick]:
        count = len(self._held) if everything else self._safe()
        released, self._held = self._held[:count], self._held[count:]
        self._released += count
        self._before = self._phrases.opening(self._before + self._folded(released))
        return released

    def _safe(self) -> int:
        """How many of the held tokens lie before any start of a phrase, in whole characters."""
        held = self._held
        if not _is_whole(held):
            return 0
        opening = len(self._phrases.opening(self._before + self._folded(held)))
        past = bisect_left(range(len(held) + 1), True, key=lambda at: len(self._folded(held[at:])) < opening)
        return next((at for at in reversed(range(past)) if _is_whole(held[:at])), 0)

    def _folded(self, picks: list[Pick]) -> str:
        pieces = (b"\0" if pick.token in self._spared else pick.piece for pick in picks)
        return b"".join(pieces).decode(errors="ignore").casefold()


def _is_whole(picks: list[Pick]) -> bool:
    """They do not end inside a character."""
    data = b"".join(pick.piece for pick in picks)
    return codecs.utf_8_decode(data, "ignore", False)[1] == len(data)
