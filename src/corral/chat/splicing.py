"""Joins runs of tokens, and keeps track of the images among them."""

from collections.abc import Iterable

from corral.core.types import Image
from corral.core.vocab import Vocab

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
