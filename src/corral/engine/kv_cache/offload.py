"""KV offloading: keeps evicted prefixes in RAM, moves the least recently used on to disk, and fetches them back.

Invariants:
- Only the step loop's thread touches the index and the blocks in RAM. Files are read and written on other threads.
- The index may name a block that is gone. Whatever goes wrong with a block is a cache miss.
- The start of a chain may be missing while the KV cache holds those tokens, since slots are evicted from their end.
- A checkpointed model's chain is of use only up to a checkpoint, which is its last link.
- A chain is marked as used from its end to its start, so that a block outlives those that depend on it.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Protocol
from weakref import WeakValueDictionary

import numpy as np

from corral.core.types import KVState
from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.blocks import BlockIndex, IndexedBlock, block_id, checkpoints_parent, root_id
from corral.engine.kv_cache.disk import DiskCache
from corral.engine.kv_cache.ops import KVBlock, OffloadKV
from corral.engine.tokens import Tokens, as_tokens, cut_after

# The most state that may be on its way to disk. More is dropped, since waiting would stall every decode. Checkpoints
# count apart from cells, since one can be this large.
_MAX_BACKLOG_BYTES = 2**28
_COPY_BYTES_PER_SECOND = 2e9
# Loading is preferred to computing unless it is slower by more than this, since it leaves the cores to others.
_LOAD_PREFERENCE_SECONDS = 0.02


class PrefillCosts(Protocol):
    """The part of the scheduler's `StepCostModel` that this package needs, and may not import."""

    def prefill_seconds(self, start: int, end: int, token_budget: int) -> float: ...


@dataclass(frozen=True)
class _Link:
    """A block in a chain, with the index of its first token in the prefix, or the length that a checkpoint follows."""

    start: int
    block: IndexedBlock


@dataclass(frozen=True)
class _PendingWrite:
    """A block on its way to disk, which can still be served from memory."""

    block: IndexedBlock
    state: KVState
    lost_ids: Future[list[bytes]]
    """The result of `DiskCache.write`."""


class OffloadCache:
    """The prefixes that have left the KV cache, as blocks in RAM and optionally on disk."""

    def __init__(
        self,
        config: SchedulerConfig,
        costs: PrefillCosts,
        ram_bytes: int,
        disk: DiskCache | None,
        threads: Executor | None = None,
    ) -> None:
        """`threads` replaces the reader and writer threads, for tests that must be repeatable."""
        self._config, self._costs, self._disk = config, costs, disk
        self._ram_limit, self._ram_bytes = ram_bytes, 0
        self._ram: OrderedDict[IndexedBlock, KVState] = OrderedDict()
        """The states of the blocks in RAM, least recently used first."""
        self._writes: deque[_PendingWrite] = deque()
        self._unreadable: deque[IndexedBlock] = deque()
        """The blocks that could not be read, until the step loop's thread takes them out of the index."""
        self._fetched: WeakValueDictionary[IndexedBlock, KVBlock] = WeakValueDictionary()
        """The fetched blocks that are still in use, so that concurrent requests for a block read it once."""
        self._reader, self._writer = threads or ThreadPoolExecutor(1), threads or ThreadPoolExecutor(1)
        self._read_bytes_per_second = 5e8
        self._token_bytes = 0.0
        """The size of the last block that was saved, for each of its tokens."""
        self._closing = False
        self._index = BlockIndex()
        for block in disk.blocks() if disk else ():
            self._index.add(block)

    @property
    def is_persistent(self) -> bool:
        """Whether there is a disk cache, whose blocks outlive the process."""
        return self._disk is not None

    # Fetching.

    def fetch(
        self, cache_salt: str, tokens: Tokens, *, start: int, held: int, limit: int, keep: int = 0
    ) -> Future[list[KVBlock]] | None:
        """Start to fetch the blocks with which a prompt can resume after `start`, up to `limit`.

        The KV cache has the cells of its first `held` tokens. Any checkpoint at the length `keep` counts as used.
        Return None if there are no such blocks, or if computing their tokens would be faster.
        """
        self._collect_io_results()
        if not self._index or limit <= start:
            return None
        chain, end = self._match_chain(cache_salt, tokens, held, limit)
        if self._config.checkpointed:
            if not (checkpoint := self._last_checkpoint(cache_salt, tokens[: max(end, held)])):
                return None
            end = checkpoint.start
            chain = [*(link for link in chain if link.start < end), checkpoint]
        if end <= start:
            return None
        needed = [
            link
            for link in chain
            if link.block.is_checkpoint or min(link.start + len(link.block.tokens), end) > held
        ]
        being_written = {write.block: write.state for write in self._writes}
        known_states = [self._ram.get(link.block, being_written.get(link.block)) for link in needed]
        load_seconds = sum(
            link.block.size / (self._read_bytes_per_second if state is None else _COPY_BYTES_PER_SECOND)
            for link, state in zip(needed, known_states, strict=True)
        )
        compute_seconds = self._costs.prefill_seconds(start, end, self._config.token_budget)
        # A range with an image is always loaded, since encoding the image costs far more than its cells.
        if load_seconds > compute_seconds + _LOAD_PREFERENCE_SECONDS and np.min(tokens[start:end]) >= 0:
            return None
        if keep and (kept := self._last_checkpoint(cache_salt, tokens[:keep])):
            chain.append(kept)
        self._mark_used([link.block for link in chain])
        if all(state is not None for state in known_states):
            done: Future[list[KVBlock]] = Future()
            done.set_result(self._gather(needed, known_states))
            return done
        return self._reader.submit(self._gather, needed, known_states)

    def _match_chain(self, cache_salt: str, tokens: Tokens, held: int, limit: int) -> tuple[list[_Link], int]:
        """Return the chain of blocks that covers the longest prefix of `tokens`, and that prefix's length.

        The first `held` tokens need no blocks.
        """
        chain: list[_Link] = []
        parent, length = root_id(cache_salt), 0
        for start, end in self._block_ranges(tokens[:limit]):
            if end <= held:
                parent, length = block_id(parent, tokens[start:end].tobytes()), end
                if block := self._index.get(parent):
                    chain.append(_Link(start, block))
                continue
            if length < start:  # Only a block that matched whole leads on to another.
                break
            nearest = self._index.nearest(parent, tokens[start:end])
            block, usable = max(nearest, key=lambda offer: offer[1], default=(None, 0))
            if not (usable and block):
                break
            chain.append(_Link(length, block))
            parent, length = block.id, length + usable
        return chain, length

    def _last_checkpoint(self, cache_salt: str, tokens: Tokens) -> _Link | None:
        """Return the checkpoint that follows the longest prefix of `tokens`, if one is stored."""
        last = None
        for parent, start, own in self._cut_into_blocks(cache_salt, tokens):
            if block := self._index.longest_prefix(checkpoints_parent(parent), own):
                last = _Link(start + len(block.tokens), block)
        return last

    def _cut_into_blocks(self, cache_salt: str, tokens: Tokens) -> Iterator[tuple[bytes, int, Tokens]]:
        """Yield the parent id, the start and the tokens of each block of a prefix."""
        parent = root_id(cache_salt)
        for start, end in self._block_ranges(tokens):
            yield parent, start, (own := tokens[start:end])
            parent = block_id(parent, own.tobytes())

    def _block_ranges(self, tokens: Tokens) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each block. A block that would end inside an image takes in all of it."""
        end = 0
        while (start := end) < len(tokens):
            end = cut_after(tokens, start + self._config.block_tokens)
            yield start, end

    def _gather(self, links: list[_Link], known_states: list[KVState | None]) -> list[KVBlock]:
        """Return a chain's blocks, reading those whose states are not known. An unreadable one ends the chain."""
        kv_blocks: list[KVBlock] = []
        for link, known in zip(links, known_states, strict=True):
            block = link.block
            kv_block = self._fetched.get(block)
            if not kv_block and (state := self._read(block) if known is None else known) is not None:
                tokens = as_tokens() if block.is_checkpoint else block.tokens
                kv_block = self._fetched[block] = KVBlock(link.start, tokens, state)
            if not kv_block:
                self._unreadable.append(block)
                return [] if self._config.checkpointed else kv_blocks
            kv_blocks.append(kv_block)
        return kv_blocks

    def _read(self, block: IndexedBlock) -> KVState | None:
        """Read a block from disk, and update the estimate of the disk's speed."""
        started = time.perf_counter()
        state = self._disk.read(block) if self._disk else None
        if state is not None:
            measured = block.size / max(time.perf_counter() - started, 1e-6)
            self._read_bytes_per_second = (self._read_bytes_per_second + measured) / 2
        return state

    # Storing.

    def offload(self, op: OffloadKV, save: Callable[[int, int], KVState]) -> None:
        """Store those of a slot's blocks that are not stored yet. `save` copies out a range of the slot's tokens."""
        self._collect_io_results()
        chain: list[IndexedBlock] = []
        room = max(self._ram_limit, self._disk.guaranteed_bytes if self._disk else 0)
        for parent, start, tokens in self._cut_into_blocks(op.cache_salt, op.tokens):
            end = start + len(tokens)
            if start and end * self._token_bytes > room:
                break  # More would push out the chain's own start, without which the rest is useless.
            if end > op.start:
                chain.append(block := self._store_cells(parent, tokens, partial(save, start, end)))
                self._token_bytes = block.size / len(block.tokens)
            for at, checkpoint in op.checkpoints.items():
                if start < at <= end and checkpoint.state is not None:
                    chain.append(self._store_checkpoint(parent, tokens[: at - start], checkpoint.state))
        self._mark_used(chain)

    def _store_cells(self, parent: bytes, tokens: Tokens, save: Callable[[], KVState]) -> IndexedBlock:
        """Return a stored block that begins with these tokens. If there is none, save one in place of any shorter."""
        nearest = list(self._index.nearest(parent, tokens))
        covering = (old for old, shared in nearest if shared == len(tokens))
        if block := next(filter(self._exists, covering), None):
            return block
        state = save()
        for superseded in (old for old, shared in nearest if shared == len(old.tokens)):
            self._discard(superseded)
        self._add(block := IndexedBlock(parent, tokens.tobytes(), state.size), state)
        return block

    def _store_checkpoint(self, parent: bytes, tokens: Tokens, state: KVState) -> IndexedBlock:
        """Return the stored checkpoint after these tokens, which is `state` if there was none."""
        block = IndexedBlock(checkpoints_parent(parent), tokens.tobytes(), state.size, is_checkpoint=True)
        if (old := self._index.get(block.id)) and self._exists(old):
            return old
        self._add(block, state)
        return block

    def _exists(self, block: IndexedBlock) -> bool:
        """Whether an indexed block is still there. A user, or another process, may have deleted its file."""
        in_memory = block in self._ram or any(write.block == block for write in self._writes)
        return in_memory or bool(self._disk and self._disk.holds(block))

    def _add(self, block: IndexedBlock, state: KVState) -> None:
        self._index.add(block)
        self._ram[block] = state
        self._ram_bytes += block.size
        self._shrink_ram()

    def _shrink_ram(self) -> None:
        """Move the least recently used blocks to disk, or drop them, until RAM is within its limit."""
        while self._ram_bytes > self._ram_limit:
            block, state = self._ram.popitem(last=False)
            self._ram_bytes -= block.size
            while self._closing and self._is_backlogged(block):
                self._writes[0].lost_ids.result()
                self._collect_io_results()
            if self._disk and not self._is_backlogged(block):
                lost_ids = self._writer.submit(self._disk.write, block, state)
                self._writes.append(_PendingWrite(block, state, lost_ids))
            else:
                self._index.discard(block.id)

    def _is_backlogged(self, block: IndexedBlock) -> bool:
        alike = (write.block for write in self._writes if write.block.is_checkpoint == block.is_checkpoint)
        return sum(other.size for other in alike) > _MAX_BACKLOG_BYTES

    def _mark_used(self, chain: list[IndexedBlock]) -> None:
        for block in reversed(chain):
            if block in self._ram:
                self._ram.move_to_end(block)
        if self._disk and (on_disk := [block for block in reversed(chain) if block not in self._ram]):
            self._writer.submit(self._disk.touch, on_disk)

    # Discarding and closing.

    def discard_prefix(self, cache_salt: str, tokens: Tokens) -> None:
        """Drop the blocks that match `tokens`, after the backend has refused one of them."""
        for parent, _, own in self._cut_into_blocks(cache_salt, tokens):
            for block, shared in list(self._index.nearest(parent, own)):
                if shared:
                    self._discard(block)
            while checkpoint := self._index.longest_prefix(checkpoints_parent(parent), own):
                self._discard(checkpoint)

    def _discard(self, block: IndexedBlock) -> None:
        self._index.discard(block.id)
        if self._ram.pop(block, None) is not None:
            self._ram_bytes -= block.size
        elif self._disk:
            self._writer.submit(self._disk.delete, block)

    def _collect_io_results(self) -> None:
        """Remove from the index the blocks that the reader and writer threads have found to be gone."""
        while self._writes and self._writes[0].lost_ids.done():
            if lost_ids := set(self._writes.popleft().lost_ids.result()):
                for lost_id in lost_ids.difference(block.id for block in self._ram):
                    self._index.discard(lost_id)
        while self._unreadable:
            if (block := self._unreadable.popleft()) not in self._ram:
                self._index.discard(block.id)

    def close(self) -> None:
        """Move the blocks in RAM to disk. Later offloads go straight there, and wait for a backlog to clear."""
        self._closing, self._ram_limit = True, 0
        self._shrink_ram()

    def flush(self) -> None:
        """Wait until every pending write is on disk."""
        self._writer.submit(lambda: None).result()
