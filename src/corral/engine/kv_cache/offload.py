"""KV offloading: keeps evicted prefixes in RAM, moves the least recently used on to disk, and fetches them back.

Invariants:
- Only the step loop's thread touches the index and the blocks in RAM. Files are read and written on other threads.
- The index may name a block that is gone. Whatever goes wrong with a block is a cache miss.
- The start of a chain may be missing while the KV cache holds those tokens, since slots are evicted from their end.
- A chain is marked as used from its end to its start, so that a block outlives those that depend on it.
"""

import sys
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakValueDictionary

import numpy as np

from corral.core.types import KVState
from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.blocks import BlockIndex, IndexedBlock, block_id, root_id
from corral.engine.kv_cache.disk import DiskCache
from corral.engine.kv_cache.ops import KVBlock, OffloadKV, resume_point
from corral.engine.tokens import Tokens, cut_after

# The most state that may be on its way to disk. More is dropped, since waiting would stall every decode.
_MAX_BACKLOG_BYTES = 2**28
_COPY_BYTES_PER_SECOND = 2e9
# Loading is preferred to computing unless it is slower by more than this, since it leaves the cores to others.
_LOAD_PREFERENCE_SECONDS = 0.02


class PrefillCosts(Protocol):
    """The part of the scheduler's `StepCostModel` that this package needs, and may not import."""

    def prefill_seconds(self, start: int, end: int, token_budget: int) -> float: ...


@dataclass(frozen=True)
class _Link:
    """A block in a chain, with the index of its first token in the prefix."""

    start: int
    block: IndexedBlock


@dataclass(frozen=True)
class _PendingWrite:
    """A block on its way to disk, which can still be served from memory."""

    block: IndexedBlock
    states: list[KVState]
    lost_ids: Future[list[bytes]]
    """The result of `DiskCache.write`."""


class OffloadCache:
    """The prefixes that have left the KV cache, as blocks in RAM and optionally on disk.

    A block's `states` are its KV, followed by its checkpoints.
    """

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
        self._block_tokens = sys.maxsize if config.checkpointed else config.block_tokens
        self._ram_limit, self._ram_bytes = ram_bytes, 0
        self._ram: OrderedDict[IndexedBlock, list[KVState]] = OrderedDict()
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
        self, cache_salt: str, tokens: Tokens, *, start: int, limit: int
    ) -> Future[list[KVBlock]] | None:
        """Start to fetch the blocks that extend the first `start` tokens of a prompt, up to `limit`.

        Return None if there are no such blocks, or if computing their tokens would be faster.
        """
        self._collect_io_results()
        if not self._index or limit <= start:
            return None
        chain, end = self._match_chain(cache_salt, tokens, start, limit)
        if end <= start:
            return None
        needed = [link for link in chain if link.start + len(link.block.tokens) > start]
        being_written = {write.block: write.states for write in self._writes}
        known_states = [self._ram.get(link.block) or being_written.get(link.block) for link in needed]
        load_seconds = sum(
            link.block.size / (_COPY_BYTES_PER_SECOND if states else self._read_bytes_per_second)
            for link, states in zip(needed, known_states, strict=True)
        )
        compute_seconds = self._costs.prefill_seconds(start, end, self._config.token_budget)
        # A range with an image is always loaded, since encoding the image costs far more than its cells.
        if load_seconds > compute_seconds + _LOAD_PREFERENCE_SECONDS and np.min(tokens[start:end]) >= 0:
            return None
        self._mark_used([link.block for link in chain])
        if all(known_states):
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
            offers = [(self._usable_length(block, shared), block) for block, shared in nearest]
            usable, block = max(offers, key=lambda offer: offer[0], default=(0, None))
            if not (usable and block):
                break
            chain.append(_Link(length, block))
            parent, length = block.id, length + usable
        return chain, length

    def _block_ranges(self, tokens: Tokens) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each block. A block that would end inside an image takes in all of it."""
        end = 0
        while (start := end) < len(tokens):
            end = cut_after(tokens, start + self._block_tokens)
            yield start, end

    def _usable_length(self, block: IndexedBlock, shared: int) -> int:
        """Return how many tokens a block can supply to a prompt that has `shared` in common with it."""
        if not self._config.checkpointed:
            return shared
        length = len(block.tokens)
        return resume_point(block.checkpoints, length, shared) if length <= self._config.cells else 0

    def _gather(self, links: list[_Link], known_states: list[list[KVState] | None]) -> list[KVBlock]:
        """Return a chain's blocks up to the first unreadable one, reading those whose states are not known."""
        kv_blocks = []
        for link, states in zip(links, known_states, strict=True):
            block = link.block
            kv_block = self._fetched.get(block)
            if not kv_block and (states := states or self._read(block)):
                checkpoints = dict(zip(block.checkpoints, states[1:], strict=True))
                kv_block = self._fetched[block] = KVBlock(link.start, block.tokens, states[0], checkpoints)
            if not kv_block:
                self._unreadable.append(block)
                break
            kv_blocks.append(kv_block)
        return kv_blocks

    def _read(self, block: IndexedBlock) -> list[KVState] | None:
        """Read a block from disk, and update the estimate of the disk's speed."""
        started = time.perf_counter()
        states = self._disk.read(block) if self._disk else None
        if states:
            measured = block.size / max(time.perf_counter() - started, 1e-6)
            self._read_bytes_per_second = (self._read_bytes_per_second + measured) / 2
        return states

    # Storing.

    def offload(self, op: OffloadKV, save: Callable[[int, int], KVState]) -> None:
        """Store those of a slot's blocks that are not stored yet. `save` copies out a range of the slot's tokens."""
        self._collect_io_results()
        chain: list[IndexedBlock] = []
        room = max(self._ram_limit, self._disk.guaranteed_bytes if self._disk else 0)
        parent = root_id(op.cache_salt)
        for start, end in self._block_ranges(op.tokens):
            tokens = op.tokens[start:end]
            if start and end * self._token_bytes > room:
                break  # More would push out the chain's own start, without which the rest is useless.
            if end <= op.start:
                parent = block_id(parent, tokens.tobytes())
                continue
            nearest = list(self._index.nearest(parent, tokens))
            covering = (old for old, shared in nearest if self._usable_length(old, shared) == len(tokens))
            block = next(filter(self._exists, covering), None)
            if not block:
                checkpoints = [kept.state for kept in op.checkpoints.values() if kept.state is not None]
                states = [save(start, end), *checkpoints]
                sizes = tuple(state.size for state in states)
                block = IndexedBlock(parent, tokens.tobytes(), tuple(op.checkpoints), sizes)
                for superseded in (old for old, shared in nearest if shared == len(old.tokens)):
                    self._discard(superseded)
                self._add(block, states)
            chain.append(block)
            parent, self._token_bytes = block.id, block.size / len(block.tokens)
        self._mark_used(chain)

    def _exists(self, block: IndexedBlock) -> bool:
        """Whether an indexed block is still there. A user, or another process, may have deleted its file."""
        in_memory = block in self._ram or any(write.block == block for write in self._writes)
        return in_memory or bool(self._disk and self._disk.holds(block))

    def _add(self, block: IndexedBlock, states: list[KVState]) -> None:
        self._index.add(block)
        self._ram[block] = states
        self._ram_bytes += block.size
        self._shrink_ram()

    def _shrink_ram(self) -> None:
        """Move the least recently used blocks to disk, or drop them, until RAM is within its limit."""
        while self._ram_bytes > self._ram_limit:
            block, states = self._ram.popitem(last=False)
            self._ram_bytes -= block.size
            while self._closing and self._backlogged:
                self._writes[0].lost_ids.result()
                self._collect_io_results()
            if self._disk and not self._backlogged:
                lost_ids = self._writer.submit(self._disk.write, block, states)
                self._writes.append(_PendingWrite(block, states, lost_ids))
            else:
                self._index.discard(block.id)

    @property
    def _backlogged(self) -> bool:
        return sum(write.block.size for write in self._writes) > _MAX_BACKLOG_BYTES

    def _mark_used(self, chain: list[IndexedBlock]) -> None:
        for block in reversed(chain):
            if block in self._ram:
                self._ram.move_to_end(block)
        if self._disk and (on_disk := [block for block in reversed(chain) if block not in self._ram]):
            self._writer.submit(self._disk.touch, on_disk)

    # Discarding and closing.

    def discard_prefix(self, cache_salt: str, tokens: Tokens) -> None:
        """Drop the blocks that match `tokens`, after the backend has refused one of them."""
        parent = root_id(cache_salt)
        for start, end in self._block_ranges(tokens):
            for block, shared in list(self._index.nearest(parent, tokens[start:end])):
                if shared:
                    self._discard(block)
            parent = block_id(parent, tokens[start:end].tobytes())

    def _discard(self, block: IndexedBlock) -> None:
        self._index.discard(block.id)
        if self._ram.pop(block, None):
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
