"""The loaded model's tokenizer, with the interface that KoboldAI United expects of a transformers tokenizer."""

from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any

from corral.client.engine import Engine

# This id fills the shorter rows of a batch, and decodes to no text.
_PADDING = -1
_CACHED_SENTENCES = 8192


class Tokenizer:
    """Encodes and decodes through the engine, without ever adding or dropping a space.

    United encodes a story sentence by sentence and joins the ids. SentencePiece adds a space before each text and
    removes one when decoding, so here every text is put after a line break, which is then taken off again.
    """

    def __init__(self, engine: Engine, model: str) -> None:
        self._koboldai_header: list[int] = []
        # At each edit United encodes every sentence and decodes every token, and each call would go to the worker.
        self._tokenize = lru_cache(_CACHED_SENTENCES)(partial(engine.tokenize, model))
        self._piece = cache(lambda token: self._text([token]))
        self._detokenize = partial(engine.detokenize, model)
        self._line_break = self._tokenize("\n")
        self._adds_space = self._text(self._tokenize("a")) == " a"

    def encode(self, text: str, max_length: int | None = None, truncation: bool = False) -> list[int]:
        """Return the ids of `text`. With `truncation`, only the first `max_length` are kept."""
        tokens = (
            self._tokenize("\n" + text)[len(self._line_break) :] if self._adds_space else self._tokenize(text)
        )
        return tokens[: max_length if truncation else None]

    def decode(self, tokens: Any) -> str:
        """Return the text of one id or several, which may be in a list, an array or a tensor."""
        given = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        ids = [int(token) for token in ([given] if isinstance(given, int) else given) if token != _PADDING]
        return self._piece(*ids) if len(ids) == 1 else self._text(ids)

    def __call__(self, texts: list[str]) -> SimpleNamespace:
        """Encode `texts` as `input_ids` of equal width, since United makes an array of them.

        The width is at least 1, because United reads the last id of even an empty reply.
        """
        rows = [self.encode(text) for text in texts]
        width = max(1, *map(len, rows))
        return SimpleNamespace(input_ids=[padded(row, width) for row in rows])

    def _text(self, tokens: list[int]) -> str:
        return self._detokenize(self._line_break + tokens).removeprefix("\n")


def padded(tokens: list[int], width: int) -> list[int]:
    return tokens + [_PADDING] * (width - len(tokens))
