"""The index of stored prefixes: chains of blocks, each named by all the tokens up to its end.

With plain attention a prefix is cut into blocks, so conversations store what they have in common once. A model with
checkpoints has state that cannot be cut, so there a block is a whole lane.
"""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from corral.engine.tokens import Tokens, as_tokens, shared_length


class IndexedBlock(msgspec.Struct, frozen=True, dict=True):
    parent: bytes
    """The id of the block before it, or `root` of its scope."""
    packed_tokens: bytes
    checkpoints: tuple[int, ...]
    sizes: tuple[int, ...]
    """The bytes of its state, and then of each checkpoint."""

    @cached_property
    def id(self) -> bytes:
        return block_id(self.parent, self.packed_tokens)

    @property
    def tokens(self) -> Tokens:
        tokens = as_tokens()
        tokens.frombytes(self.packed_tokens)
        return tokens

    @property
    def size(self) -> int:
        return sum(self.sizes)


def root(cache_salt: str) -> bytes:
    return hashlib.sha256(b"scope " + cache_salt.encode()).digest()


def block_id(parent: bytes, packed_tokens: bytes) -> bytes:
    return hashlib.sha256(parent + packed_tokens).digest()


def _order(block: IndexedBlock) -> bytes:
    return block.packed_tokens


@dataclass
class BlockIndex:
    _blocks: dict[bytes, IndexedBlock] = field(default_factory=dict)
    _children: dict[bytes, list[IndexedBlock]] = field(default_factory=dict)
    """Sorted, so the block that has most in common with some tokens is next to where they would go."""

    def add(self, block: IndexedBlock) -> None:
        self.discard(block.id)
        self._blocks[block.id] = block
        insort(self._children.setdefault(block.parent, []), block, key=_order)

    def discard(self, block_id: bytes) -> None:
        if block := self._blocks.pop(block_id, None):
            siblings = self._children[block.parent]
            del siblings[bisect_left(siblings, block.packed_tokens, key=_order)]
            if not siblings:
                del self._children[block.parent]

    def nearest(self, parent: bytes, tokens: Tokens) -> Iterator[tuple[IndexedBlock, int]]:
        """The children of `parent` that are most like `tokens`, each with the length that it shares."""
        siblings = self._children.get(parent, [])
        place = bisect_left(siblings, tokens.tobytes(), key=_order)
        for block in siblings[max(place - 1, 0) : place + 1]:
            yield block, shared_length(block.tokens, tokens)
