"""A prompt as the engine takes it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from corral.core.types import Image
from corral.core.vocab import Vocab
from corral.engine.output.parser import OutputParser


@dataclass(frozen=True)
class TokenizedPrompt:
    tokens: list[int]
    """One for each cell. A negative one is no token: it stands for a cell of an image."""
    new_parser: Callable[[], OutputParser] = OutputParser
    """Called once for each reply."""
    images: dict[int, Image] = field(default_factory=dict)
    """By the index of each one's first cell."""
    history_length: int = 0
    """Where the messages end and the opening of the reply starts. The next turn shares at least this much."""
    last_user_boundary: int = 0
    """Where the last user message ends. A template may rewrite all that follows, once another one comes."""
    shorter: Sequence[Callable[[], "TokenizedPrompt"]] = ()
    """A conversation without its oldest turn, without its two oldest, and so on. System messages always stay."""


# MERGED: Joins runs of tokens, and keeps track of the images among them.


TokensWithImages = tuple[list[int], dict[int, Image]]
"""Tokens, and the images among them by the index of each one's first cell."""


def spliced(runs: Iterable[TokensWithImages]) -> TokensWithImages:
    tokens: list[int] = []
    images: dict[int, Image] = {}
    for own_tokens, own_images in runs:
        images |= {len(tokens) + start: image for start, image in own_images.items()}
        tokens += own_tokens
    return tokens, images


def opened(seen: TokensWithImages, vocab: Vocab) -> TokensWithImages:
    return spliced([(vocab.opening_for(seen[0]), {}), seen])
