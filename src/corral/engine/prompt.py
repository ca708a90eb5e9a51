"""A prompt as the engine takes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from corral.core.types import Image
from corral.engine.output.parser import OutputParser


@dataclass(frozen=True)
class TokenizedPrompt:
    tokens: list[int]
    """One for each cell. A negative one is no token: it stands for a cell of an image."""
    new_reader: Callable[[], OutputParser] = OutputParser
    """Called once for each reply."""
    images: dict[int, Image] = field(default_factory=dict)
    """By the index of each one's first cell."""
    history_length: int = 0
    """Where the messages end and the opening of the reply starts. The next turn shares at least this much."""
    anchor: int = 0
    """Where the last user message ends. A template may rewrite all that follows, once another one comes."""
    shorter: Sequence[Callable[[], "TokenizedPrompt"]] = ()
    """A conversation without its oldest turn, without its two oldest, and so on. System messages always stay."""
