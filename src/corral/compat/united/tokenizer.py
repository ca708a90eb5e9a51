"""The loaded model's own tokenizer, in the shape that United expects of one from transformers."""

from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any

from corral.client.engine import Engine

PADDING = -1
"""Fills the shorter rows of a batch, and stands for no text."""

_SENTENCES = 8192


class Tokenizer:
    """United encodes a story sentence by sentence and joins the ids, so no text may gain or lose a space.

    SentencePiece adds one before a text and takes one off again, so here every text follows a line break.
    """

    def __init__(self, engine: Engine, model: str) -> None:
        self._koboldai_header: list[int] = []
        # At each edit United encodes every sentence and decodes every token, and each call would cross a pipe.
        self._tokenize = lru_cache(_SENTENCES)(partial(engine.tokenize, model))
        self._piece = cache(lambda token: self._text([token]))
        self._detokenize = partial(engine.detokenize, model)
        self._line_break = self._tokenize("\n")
        self._adds_space = self._text(self._tokenize("a")) == " a"

    def encode(self, text: str, max_length: int | None = None, truncation: bool = False) -> list[int]:
        tokens = (
            self._tokenize("\n" + text)[len(self._line_break) :] if self._adds_space else self._tokenize(text)
        )
        return tokens[: max_length if truncation else None]

    def decode(self, tokens: Any) -> str:
        """Takes one id or several, also as an array or a tensor."""
        given = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        ids = [int(token) for token in ([given] if isinstance(given, int) else given) if token != PADDING]
        return self._piece(*ids) if len(ids) == 1 else self._text(ids)

    def __call__(self, texts: list[str], width: int | None = None) -> SimpleNamespace:
        """Rows of one `width`, since United makes an array of them. It reads a last id from even an empty reply."""
        rows = [self.encode(text) for text in texts]
        width = width or max(1, *map(len, rows))
        return SimpleNamespace(input_ids=[(row + [PADDING] * width)[:width] for row in rows])

    def _text(self, tokens: list[int]) -> str:
        return self._detokenize(self._line_break + tokens).removeprefix("\n")
