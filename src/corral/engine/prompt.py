"""A tokenized prompt, as the input processor hands it to the engine, and helpers that join tokens with images."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from corral.core.types import Image
from corral.core.vocab import Vocab
from corral.engine.output.parser import OutputParser

TokensWithImages = tuple[list[int], dict[int, Image]]
"""Tokens, and the images among them by the index of each image's first cell."""


@dataclass(frozen=True)
class TokenizedPrompt:
    """A prompt's tokens and images, with what the engine needs to cache it, truncate it and parse its replies."""

    tokens: list[int]
    """One entry for each KV cell. A negative entry is not a token: it stands for a cell of an image."""
    new_parser: Callable[[], OutputParser] = OutputParser
    """Makes the output parser of one reply."""
    images: dict[int, Image] = field(default_factory=dict)
    """The images, by the index of each one's first cell."""
    history_length: int = 0
    """Where the messages end and the generation prompt starts. The next turn shares at least this many tokens.

    This and `last_user_boundary` are 0 unless the model needs checkpoints.
    """
    last_user_boundary: int = 0
    """Where the last user message ends. A template may rewrite all that follows once another user message comes."""
    shorter: Sequence[Callable[[], "TokenizedPrompt"]] = ()
    """Functions that render the conversation without its oldest turn, without its two oldest, and so on.

    Once only the last turn is left, its oldest rounds of tool calls go. System messages always stay.
    """
    num_messages: int = 0
    """The number of messages that a conversation's tokens hold, apart from a model file's system prompt."""
    kept_ends: tuple[list[int], list[int]] | None = None
    """The tokens of a truncated raw prompt that stayed before and after the cut, without BOS token and memory."""
    memory_start: int = 0
    """How many characters at the start of the `memory` option are too far from its end to stay."""
    warning: str | None = None
    """The warning that parts of the prompt were replaced by notes, or dropped before it was tokenized."""


def concatenate(runs: Iterable[TokensWithImages]) -> TokensWithImages:
    """Concatenate runs of tokens, and move the index of each image to match."""
    tokens: list[int] = []
    images: dict[int, Image] = {}
    for run_tokens, run_images in runs:
        images |= {len(tokens) + start: image for start, image in run_images.items()}
        tokens += run_tokens
    return tokens, images


def with_bos(run: TokensWithImages, vocab: Vocab) -> TokensWithImages:
    """Put the BOS token before the tokens, if the model expects one and it is not there yet."""
    return concatenate([(vocab.missing_bos(run[0]), {}), run])
