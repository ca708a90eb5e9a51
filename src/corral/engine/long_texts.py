"""Texts that are far longer than the context, of which only the ends are tokenized.

A text is cut at the end of a word, some tokens beyond those that are wanted. So the wanted tokens are those of the
whole text, and the work grows with the context length and not with the text.
"""

import re
from collections.abc import Iterator

from corral.core.errors import ContextOverflowError
from corral.core.vocab import Vocab

# Text has about four characters for each token. One with more than this for each token of the context is suspect.
_SUSPECT_CHARACTERS_PER_TOKEN = 8
# Up to this many characters for each token of the context, a text that will be truncated is tokenized whole.
_WHOLE_CHARACTERS_PER_TOKEN = 32
_SLICE_CHARACTERS = 2**16
# The tokens beside a cut may differ from the whole text's.
_MARGIN_TOKENS = 64
# A longer run without white space is cut anywhere, as the tokenizer itself does.
_LONGEST_WORD_CHARACTERS = 2**20
_FIRST_WORD_END = re.compile(r"(?<=\S)\s")
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


def refuse_if_far_too_long(text: str, vocab: Vocab, context_length: int, remedy: str) -> None:
    """Raise if the start of a long text alone exceeds the context. The error's number of tokens is an estimate."""
    if len(text) <= max(_SUSPECT_CHARACTERS_PER_TOKEN * context_length, 2 * _SLICE_CHARACTERS):
        return
    tokens = 0
    for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
        tokens += len(vocab.encode(text[end - _SLICE_CHARACTERS : end], parse_special=True))
        if tokens > 1.25 * context_length:  # The margin is for the tokens that the cuts add.
            estimate = tokens * len(text) // end
            raise ContextOverflowError(
                f"This model's maximum context length is {context_length} tokens. However, the input has about "
                f"{estimate} tokens. {remedy}",
                estimate,
                context_length,
            )


def head(text: str, vocab: Vocab, context_length: int) -> str:
    """Return as much of a text's start as truncation at its end could keep, and some more."""
    is_short = len(text) <= _WHOLE_CHARACTERS_PER_TOKEN * context_length
    return text if is_short else text[: head_length(text, vocab, context_length)]


def head_length(text: str, vocab: Vocab, context_length: int) -> int:
    """Return the length of a start of the text that overfills the context, or else that of the whole text."""
    length = _SUSPECT_CHARACTERS_PER_TOKEN * context_length
    while length < len(text):
        latest = min(length + _LONGEST_WORD_CHARACTERS, len(text))
        word_end = _FIRST_WORD_END.search(text, length, latest)
        length = word_end.start() if word_end else latest
        if length < len(text) and _overfills(text[:length], vocab, context_length):
            return length
        length *= 4
    return len(text)


def middle(text: str, vocab: Vocab, context_length: int) -> range:
    """Return a span of a text such that what is on each side of it overfills the context. It may be empty."""
    stop = tail_start(text, vocab, context_length)
    return range(head_length(text, vocab, context_length) if stop else 0, stop)


def tail_start(text: str, vocab: Vocab, context_length: int) -> int:
    """Return where an end of the text starts that overfills the context, or else 0."""
    for dropped in droppable_lengths(len(text), context_length):
        earliest = max(dropped - _LONGEST_WORD_CHARACTERS, 0)
        word_end = _LAST_WORD_END.match(text, earliest, dropped + 1)
        start = word_end.end() if word_end else earliest
        if start and _overfills(text[start:], vocab, context_length):
            return start
    return 0


def droppable_lengths(length: int, context_length: int) -> Iterator[int]:
    """Yield how many characters to drop from the start of a long text, and then fewer, in case too little is left.

    Each is a multiple of a long step. So it stays the same while the text grows, and so does the cut in the rest.
    """
    step = _WHOLE_CHARACTERS_PER_TOKEN * context_length // 2
    while length > 2 * step:
        yield (length - step) // step * step
        step *= 4


def _overfills(text: str, vocab: Vocab, context_length: int) -> bool:
    return len(vocab.encode(text, parse_special=True)) > context_length + _MARGIN_TOKENS
