"""Keeps banned strings out of a reply, whatever their case and however tokens spell them.

Tokens that may begin a banned string are held back from the caller. When they complete one, the reply rewinds to
the first of them, and samples again with that token forbidden at that position.
"""

import codecs
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from corral.core.events import Logprob
from corral.core.sampling import Edits
from corral.core.vocab import Vocab, tokens_containing
from corral.engine.output.holdback import HoldbackMatcher
from corral.engine.sampling.logits_processors import SparseProcessor, make_edits
from corral.engine.tokens import Tokens

# As in KoboldCpp, a phrase of one token that is shorter than this bans every token that contains it.
_SHORT_WORD_BYTES = 12


class SampledToken(NamedTuple):
    """A token of the reply that has not gone to the detokenizer yet."""

    piece: bytes
    """The bytes that the token adds to the reply's text."""
    token: int
    logprob: Logprob | None


class BannedPhrases:
    """A request's `banned_strings`, prepared once for all its replies. Texts to match must be case-folded."""

    def __init__(self, texts: Iterable[str], vocab: Vocab) -> None:
        texts = [text for text in texts if text]
        self._folded = {text.casefold() for text in texts}
        self._holdback = HoldbackMatcher(self._folded)
        self._vocab = vocab
        tokens: set[int] = set()
        for text in texts:
            if len(named := vocab.encode(text, parse_special=True)) == 1 and named[0] in vocab.controls:
                tokens.add(named[0])
            elif len(text.encode()) < _SHORT_WORD_BYTES and len(vocab.encode_continuation(text)) == 1:
                containing = set(tokens_containing(vocab, text, any_case=True).tolist())
                # Control tokens are exempt: a ban on "end" is no ban on "<|endoftext|>".
                tokens |= containing - vocab.controls - vocab.ends
        self.tokens = np.array(list(tokens), np.intp)
        """The tokens that are forbidden outright, and so never cause a rewind."""

    def is_phrase(self, token: int) -> bool:
        """Return whether a special token's whole name is one of the phrases."""
        return self._vocab.name(token).casefold() in self._folded

    def occur_in(self, text: str) -> bool:
        return any(phrase in text for phrase in self._folded)

    def partial_match(self, text: str) -> str:
        """Return the longest end of `text` that is the beginning of a phrase."""
        return text[self._holdback.partial_start(text) :]


class BannedStrings(SparseProcessor):
    """Holds back one reply's last tokens while they may begin a phrase, and forbids those that began one."""

    applies_to_drafts = False

    def __init__(self, phrases: BannedPhrases, markers: Iterable[int] = ()) -> None:
        self._phrases = phrases
        self._exempt = frozenset(token for token in markers if not phrases.is_phrase(token))
        """The parser's markers are not words of the reply: a ban on "think" is no ban on "</think>"."""
        self._forbidden = make_edits(np.setdiff1d(phrases.tokens, np.array([*self._exempt], np.intp)))
        self._held: list[SampledToken] = []
        self._released_count = 0
        self._released_tail = ""
        """The end of the released text that begins a phrase. It led to none, but after a rewind it may."""
        self._tried: dict[int, list[int]] = {}
        """The tokens that began a phrase, by their position in the reply."""

    def edits(self, tokens: Tokens, prompt_length: int) -> Iterator[Edits]:
        yield self._forbidden
        if tried := self._tried.get(self._released_count + len(self._held)):
            yield make_edits(tried)

    def hold(self, sampled: SampledToken) -> int:
        """Add a token to those held back, and return how many tokens the reply must rewind.

        That is 0 unless the token completes a phrase. A rewind goes to the phrase's first token that is still held.
        """
        held = self._held
        held.append(sampled)
        if not self._phrases.occur_in(self._released_tail + self._folded_text(held)):
            return 0
        starts = reversed(range(len(held)))
        start = next((at for at in starts if self._phrases.occur_in(self._folded_text(held[at:]))), 0)
        position, count = self._released_count + start, len(held) - start
        self._tried = {at: ids for at, ids in self._tried.items() if self._released_count <= at <= position}
        self._tried.setdefault(position, []).append(held[start].token)
        del held[start:]
        return count

    def release(self, *, everything: bool = False) -> list[SampledToken]:
        """Remove and return the held tokens that can no longer begin a phrase, or all at the reply's end."""
        count = len(self._held) if everything else self._safe_count()
        released, self._held = self._held[:count], self._held[count:]
        self._released_count += count
        self._released_tail = self._phrases.partial_match(self._released_tail + self._folded_text(released))
        return released

    def _safe_count(self) -> int:
        """Count the held tokens that lie before any beginning of a phrase, and that make whole characters."""
        held = self._held
        if not _ends_on_character(held):
            return 0
        partial = len(self._phrases.partial_match(self._released_tail + self._folded_text(held)))
        past = bisect_left(
            range(len(held) + 1), True, key=lambda at: len(self._folded_text(held[at:])) < partial
        )
        return next((at for at in reversed(range(past)) if _ends_on_character(held[:at])), 0)

    def _folded_text(self, tokens: list[SampledToken]) -> str:
        pieces = (b"\0" if sampled.token in self._exempt else sampled.piece for sampled in tokens)
        return b"".join(pieces).decode(errors="ignore").casefold()


def _ends_on_character(tokens: list[SampledToken]) -> bool:
    """Return whether the tokens' bytes end between UTF-8 characters, and not inside one."""
    data = b"".join(sampled.piece for sampled in tokens)
    return codecs.utf_8_decode(data, "ignore", False)[1] == len(data)
