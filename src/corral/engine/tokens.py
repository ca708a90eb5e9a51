"""Token ids in an array, which grows like a list and compares like NumPy's."""

from array import array
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

Tokens: TypeAlias = "array[int]"


def as_tokens(tokens: Iterable[int] = ()) -> Tokens:
    return array("i", tokens)


def shared_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    if not length or a[0] != b[0]:
        return 0
    differs = np.frombuffer(a, np.int32, length) != np.frombuffer(b, np.int32, length)
    return int(differs.argmax()) or length
