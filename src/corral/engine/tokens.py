"""Arrays of token ids, which grow like a list and which NumPy can compare without a copy.

Each cell of an image is a negative token: 29 bits of a hash of the image, and two flags. So the prefix cache and the
offload cache match an image as they match text, and the tokens alone tell where it starts and its cells' positions.
"""

import hashlib
from array import array
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

Tokens: TypeAlias = "array[int]"

_IMAGE = -(2**31)
_CONTINUES = _IMAGE | 1
"""The flag of every cell of an image but its first."""
_STACKED = _IMAGE | 2
"""The flag of a cell that does not advance the position, as most of an image's cells do not with M-RoPE."""


# Two arrays are compared in pieces, the first of this length and each next one longer, so a short match is quick.
_FIRST_COMPARED_TOKENS = 4096


def as_tokens(tokens: Iterable[int] = ()) -> Tokens:
    return array("i", tokens)


def image_tokens(identity: bytes, cells: int, span: int) -> list[int]:
    """Make the tokens of an image that takes `cells` cells and advances the position by `span`.

    `identity` must hold everything that shapes the image's embeddings.
    """
    tokens = np.frombuffer(hashlib.shake_256(identity).digest(4 * cells), "<i4") & ~3 | _IMAGE
    tokens[1:] |= _CONTINUES
    tokens[span:] |= _STACKED
    return list(tokens.tolist())


def is_inside_image(tokens: Tokens, length: int) -> bool:
    """Whether a cut after `length` tokens would split an image."""
    return length < len(tokens) and tokens[length] & _CONTINUES == _CONTINUES


def cut_before(tokens: Tokens, length: int) -> int:
    """Return the nearest length at or before `length` that does not split an image."""
    while is_inside_image(tokens, length):
        length -= 1
    return length


def cut_after(tokens: Tokens, length: int) -> int:
    """Return the nearest length at or after `length` that does not split an image, and at most all the tokens."""
    while is_inside_image(tokens, length):
        length += 1
    return min(length, len(tokens))


def position(tokens: Tokens, length: int) -> int:
    """Return the model's position after `length` tokens, which must not split an image."""
    return length - count_stacked(tokens[:length])


def count_stacked(tokens: Tokens) -> int:
    """Count the cells of images that do not advance the position."""
    return int(np.count_nonzero(np.frombuffer(tokens, np.int32) & _STACKED == _STACKED))


def shared_length(a: Tokens, b: Tokens, known: int = 0) -> int:
    """Return the length of the common prefix of two arrays, which never ends inside an image.

    Their first `known` tokens are taken to be equal.
    """
    length, size = min(len(a), len(b)), _FIRST_COMPARED_TOKENS
    while known < length and a[known] == b[known]:
        count, offset = min(size, length - known), known * a.itemsize
        differs = np.frombuffer(a, np.int32, count, offset) != np.frombuffer(b, np.int32, count, offset)
        known, size = known + (int(differs.argmax()) or count), 8 * size
    return cut_before(a, cut_before(b, known))
