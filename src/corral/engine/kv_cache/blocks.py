"""The index of offloaded prefixes. A prefix is a chain of blocks, each identified by all the tokens up to its end.

A prefix is cut into blocks, so what conversations have in common is stored once. These hold the cells of full
attention. A checkpoint is a block of its own, which hangs beside the block in which it lies and has no children.
"""

import hashlib
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from functools import cached_property

import msgspec

from corral.engine.tokens import Tokens, as_tokens, shared_length


class IndexedBlock(msgspec.Struct, frozen=True, dict=True):
    """The description of an offloaded block. It is also the header of the block's file, field names included."""

    parent: bytes
    """The id of the block before it, or the `root_id` of its cache salt."""
    packed_tokens: bytes
    size: int
    """The size of its state in bytes."""
    is_checkpoint: bool = False
    """Whether its state is the running state after its tokens. `parent` is then a `checkpoints_parent`."""

    @cached_property
    def id(self) -> bytes:
        return block_id(self.parent, self.packed_tokens)

    @property
    def tokens(self) -> Tokens:
        tokens = as_tokens()
        tokens.frombytes(self.packed_tokens)
        return tokens


def block_id(parent: bytes, packed_tokens: bytes) -> bytes:
    return hashlib.sha256(parent + packed_tokens).digest()


def checkpoints_parent(parent: bytes) -> bytes:
    """Return the parent id of the checkpoints that lie within the children of a block."""
    return hashlib.sha256(b"checkpoints " + parent).digest()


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

    def longest_prefix(self, parent: bytes, tokens: Tokens) -> IndexedBlock | None:
        """Return the longest child of `parent` with whose tokens `tokens` begin, if there is one."""
        siblings = self._children.get(parent, [])
        while index := bisect_right(siblings, tokens.tobytes(), key=_sort_key):
            block = siblings[index - 1]
            if tokens.tobytes().startswith(block.packed_tokens):
                return block
            tokens = tokens[: shared_length(block.tokens, tokens)]
        return None


def _sort_key(block: IndexedBlock) -> bytes:
    return block.packed_tokens
