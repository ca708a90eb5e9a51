"""The index of offloaded prefixes. A prefix is a chain of blocks, each identified by all the tokens up to its end.

With full attention a prefix is cut into blocks, so what conversations have in common is stored once. The state of
a model that needs checkpoints cannot be cut, so there a block is a whole slot.
"""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Iterator
from functools import cached_property

import msgspec

from corral.engine.tokens import Tokens, as_tokens, shared_length


class IndexedBlock(msgspec.Struct, frozen=True, dict=True):
    """The description of an offloaded block. It is also the header of the block's file, field names included."""

    parent: bytes
    """The id of the block before it, or the `root_id` of its cache salt."""
    packed_tokens: bytes
    checkpoints: tuple[int, ...]
    """The number of tokens that each of its checkpoints follows."""
    sizes: tuple[int, ...]
    """The size in bytes of its state, and then of each checkpoint."""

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


def block_id(parent: bytes, packed_tokens: bytes) -> bytes:
    return hashlib.sha256(parent + packed_tokens).digest()


def root_id(cache_salt: str) -> bytes:
    """Return the parent id of every first block under a cache salt. The names of stored files depend on it."""
    return hashlib.sha256(b"scope " + cache_salt.encode()).digest()


class BlockIndex:
    """The offloaded blocks, as a tree that can be searched for the child most like some tokens."""

    def __init__(self) -> None:
        self._blocks: dict[bytes, IndexedBlock] = {}
        self._children: dict[bytes, list[IndexedBlock]] = {}
        """Each parent's blocks, sorted, so that the best match for some tokens is next to where they would go."""

    def add(self, block: IndexedBlock) -> None:
        """Add a block, in place of any with the same id."""
        self.discard(block.id)
        self._blocks[block.id] = block
        insort(self._children.setdefault(block.parent, []), block, key=_sort_key)

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def get(self, wanted_id: bytes) -> IndexedBlock | None:
        return self._blocks.get(wanted_id)

    def discard(self, lost_id: bytes) -> None:
        if block := self._blocks.pop(lost_id, None):
            siblings = self._children[block.parent]
            del siblings[bisect_left(siblings, block.packed_tokens, key=_sort_key)]
            if not siblings:
                del self._children[block.parent]

    def nearest(self, parent: bytes, tokens: Tokens) -> Iterator[tuple[IndexedBlock, int]]:
        """Yield the children of `parent` that are most like `tokens`, each with the length of the common prefix."""
        siblings = self._children.get(parent, [])
        index = bisect_left(siblings, tokens.tobytes(), key=_sort_key)
        for block in siblings[max(index - 1, 0) : index + 1]:
            yield block, shared_length(block.tokens, tokens)


def _sort_key(block: IndexedBlock) -> bytes:
    return block.packed_tokens
