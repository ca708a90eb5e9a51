"""Token ids in an array, which grows like a list and compares like NumPy's.

A cell of an image is a negative number: 29 bits of a hash of the image, and two flags. So the pool and the tiers
find an image as they find text, and the tokens alone tell where it starts and which positions its cells have.
"""

import hashlib
from array import array
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

Tokens: TypeAlias = "array[int]"

_IMAGE = -(2**31)
_CONTINUES = _IMAGE | 1
"""Every cell of an image but its first."""
_STACKED = _IMAGE | 2
"""A cell that does not move the text's position on."""


def as_tokens(tokens: Iterable[int] = ()) -> Tokens:
    return array("i", tokens)


def image_tokens(identity: bytes, cells: int, span: int) -> list[int]:
    """`identity` holds everything that shapes the image's embeddings."""
    tokens = np.frombuffer(hashlib.shake_256(identity).digest(4 * cells), "<i4") & ~3 | _IMAGE
    tokens[1:] |= _CONTINUES
    tokens[span:] |= _STACKED
    return list(tokens.tolist())


def is_inside_image(tokens: Tokens, length: int) -> bool:
    return length < len(tokens) and tokens[length] & _CONTINUES == _CONTINUES


def cut_before(tokens: Tokens, length: int) -> int:
    """The nearest place to cut at or before `length`, since an image is never cut."""
    while is_inside_image(tokens, length):
        length -= 1
    return length


def cut_after(tokens: Tokens, length: int) -> int:
    while is_inside_image(tokens, length):
        length += 1
    return min(length, len(tokens))


def position(tokens: Tokens, length: int) -> int:
    """What libllama calls the place after `length` tokens, which is not inside an image."""
    return length - int(np.count_nonzero(np.frombuffer(tokens, np.int32, length) & _STACKED == _STACKED))


def shared_length(a: Tokens, b: Tokens) -> int:
    """Never inside an image."""
    length = min(len(a), len(b))
    if not length or a[0] != b[0]:
        return 0
    differs = np.frombuffer(a, np.int32, length) != np.frombuffer(b, np.int32, length)
    return cut_before(a, cut_before(b, int(differs.argmax()) or length))
