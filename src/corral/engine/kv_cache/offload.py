"""Keeps evicted prefixes in RAM, moves the least recently used on to disk, and brings them back.

Invariants:
- Only the step loop's thread touches the index and the RAM tier. Files are read and written on other threads.
- The index may name a block that is gone. Whatever goes wrong with a block is a miss.
- A chain is marked as used from its end to its start, so that a block outlives those that need it.
"""

import sys
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakValueDictionary

from corral.core.types import KVState
from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.blocks import BlockIndex, IndexedBlock, root
from corral.engine.kv_cache.disk import DiskCache
from corral.engine.kv_cache.ops import KVBlock, OffloadKV, resume_point
from corral.engine.sched.cost_model import StepCostModel
from corral.engine.tokens import Tokens, cut_after

# States on their way to disk. Past this, more are dropped, since waiting would stall every stream.
_BACKLOG_BYTES = 2**28
_COPY_BYTES_PER_SECOND = 2e9
# Restoring wins all closer calls, since it leaves the cores to other requests.
_BENEFIT_OF_DOUBT_SECONDS = 0.02


@dataclass(frozen=True)
class _Link:
    start: int
    block: IndexedBlock


@dataclass(frozen=True)
class _Write:
    block: IndexedBlock
    states: list[KVState]
    gone: Future[list[bytes]]


class OffloadCache:
    def __init__(
        self,
        config: SchedulerConfig,
        costs: StepCostModel,
        ram_bytes: int,
        disk: DiskCache | None,
        threads: Executor | None = None,
    ) -> None:
        """`threads` stands in for the reader and the writer, for tests that must be repeatable."""
        self._config, self._costs, self._disk = config, costs, disk
        self._block_tokens = sys.maxsize if config.checkpointed else config.block_tokens
        self._ram_limit, self._ram_bytes = ram_bytes, 0
        self._ram: OrderedDict[IndexedBlock, list[KVState]] = OrderedDict()
        self._writes: deque[_Write] = deque()
        self._unreadable: deque[IndexedBlock] = deque()
        self._fetched: WeakValueDictionary[IndexedBlock, KVBlock] = WeakValueDictionary()
        """So that requests which want the same block together read it once."""
        self._reader, self._writer = threads or ThreadPoolExecutor(1), threads or ThreadPoolExecutor(1)
        self._read_bytes_per_second = 5e8
        self._closing = False
        self._index = BlockIndex()
        for block in disk.blocks() if disk else ():
            self._index.add(block)

    @property
    def lasts(self) -> bool:
        return self._disk is not None

    def recall(self, cache_salt: str, tokens: Tokens, have: int, limit: int) -> Future[list[KVBlock]] | None:
        """Start to fetch what takes `tokens` past the `have` in the pool, if that beats computing them."""
        self._settle()
        chain, reach = self._find(cache_salt, tokens, limit)
        needed = [link for link in chain if link.start + len(link.block.tokens) > have]
        if reach <= have:
            return None
        held = {write.block: write.states for write in self._writes} | self._ram
        known = [held.get(link.block) for link in needed]
        restoring = sum(
            link.block.size / (_COPY_BYTES_PER_SECOND if states else self._read_bytes_per_second)
            for link, states in zip(needed, known, strict=True)
        )
        computing = self._costs.prefill_seconds(have, reach, self._config.token_budget)
        # Encoding an image costs far more than its cells.
        if restoring > computing + _BENEFIT_OF_DOUBT_SECONDS and min(tokens[have:reach]) >= 0:
            return None
        self._mark_used([link.block for link in chain])
        if all(known):
            done: Future[list[KVBlock]] = Future()
            done.set_result(self._fetch(needed, known))
            return done
        return self._reader.submit(self._fetch, needed, known)

    def _find(self, cache_salt: str, tokens: Tokens, limit: int) -> tuple[list[_Link], int]:
        """The chain that reaches furthest into `tokens`, and how far."""
        chain: list[_Link] = []
        parent, reach = root(cache_salt), 0
        for start, end in self._cuts(tokens[:limit]):
            # Only a block that is used whole leads on to another.
            if reach < start:
                break
            wanted = tokens[start:end]
            offers = [
                (self._usable(block, shared), block) for block, shared in self._index.nearest(parent, wanted)
            ]
            usable, block = max(offers, key=lambda offer: offer[0], default=(0, None))
            if not (usable and block):
                break
            chain.append(_Link(reach, block))
            parent, reach = block.id, reach + usable
        return chain, reach

    def _cuts(self, tokens: Tokens) -> Iterator[tuple[int, int]]:
        """Where each block starts and ends. One that would end inside an image takes in all of it."""
        end = 0
        while (start := end) < len(tokens):
            yield start, (end := cut_after(tokens, start + self._block_tokens))

    def _usable(self, block: IndexedBlock, shared: int) -> int:
        if not self._config.checkpointed:
            return shared
        length = len(block.tokens)
        return resume_point(block.checkpoints, length, shared) if length <= self._config.cells else 0

    def _fetch(self, links: list[_Link], known: list[list[KVState] | None]) -> list[KVBlock]:
        """As far as the first block that cannot be read."""
        pieces = []
        for link, states in zip(links, known, strict=True):
            block = link.block
            piece = self._fetched.get(block)
            if not piece and (states := states or self._read(block)):
                checkpoints = dict(zip(block.checkpoints, states[1:], strict=True))
                piece = self._fetched[block] = KVBlock(link.start, block.tokens, states[0], checkpoints)
            if not piece:
                self._unreadable.append(block)
                break
            pieces.append(piece)
        return pieces

    def _read(self, block: IndexedBlock) -> list[KVState] | None:
        started = time.perf_counter()
        states = self._disk.read(block) if self._disk else None
        if states:
            measured = block.size / max(time.perf_counter() - started, 1e-6)
            self._read_bytes_per_second = (self._read_bytes_per_second + measured) / 2
        return states

    def keep(self, spill: OffloadKV, save: Callable[[int, int], KVState]) -> None:
        """Store the blocks of a lane that are not stored yet. `save` copies a range of it."""
        self._settle()
        chain: list[IndexedBlock] = []
        room = max(self._ram_limit, self._disk.sure_bytes if self._disk else 0)
        parent = root(spill.cache_salt)
        for start, end in self._cuts(spill.tokens):
            tokens = spill.tokens[start:end]
            near = list(self._index.nearest(parent, tokens))
            covering = (block for block, shared in near if self._usable(block, shared) == len(tokens))
            block = next(filter(self._exists, covering), None)
            if not block:
                checkpoints = [kept.state for kept in spill.checkpoints.values() if kept.state is not None]
                states = [save(start, end), *checkpoints]
                block = IndexedBlock(
                    parent, tokens.tobytes(), tuple(spill.checkpoints), tuple(state.size for state in states)
                )
                for outgrown in (old for old, shared in near if shared == len(old.tokens)):
                    self._forget(outgrown)
                self._add(block, states)
            chain.append(block)
            parent, room = block.id, room - block.size
            # Going on would push out the chain's own start, without which the rest is of no use.
            if room < block.size:
                break
        self._mark_used(chain)

    def _exists(self, block: IndexedBlock) -> bool:
        """A user, or another process that needed the room, may have deleted its file."""
        in_hand = block in self._ram or any(write.block == block for write in self._writes)
        return in_hand or bool(self._disk and self._disk.holds(block))

    def _add(self, block: IndexedBlock, states: list[KVState]) -> None:
        self._index.add(block)
        self._ram[block] = states
        self._ram_bytes += block.size
        self._shrink_ram()

    def _shrink_ram(self) -> None:
        while self._ram_bytes > self._ram_limit:
            block, states = self._ram.popitem(last=False)
            self._ram_bytes -= block.size
            while self._closing and self._backlogged:
                self._writes[0].gone.result()
                self._settle()
            if self._disk and not self._backlogged:
                self._writes.append(
                    _Write(block, states, self._writer.submit(self._disk.write, block, states))
                )
            else:
                self._index.discard(block.id)

    @property
    def _backlogged(self) -> bool:
        return sum(write.block.size for write in self._writes) > _BACKLOG_BYTES

    def _mark_used(self, chain: list[IndexedBlock]) -> None:
        for block in reversed(chain):
            if block in self._ram:
                self._ram.move_to_end(block)
        if self._disk and (written := [block for block in reversed(chain) if block not in self._ram]):
            self._writer.submit(self._disk.touch, written)

    def _forget(self, block: IndexedBlock) -> None:
        self._index.discard(block.id)
        if self._ram.pop(block, None):
            self._ram_bytes -= block.size
        elif self._disk:
            self._writer.submit(self._disk.delete, block)

    def forget(self, cache_salt: str, tokens: Tokens) -> None:
        """Drop the chain that these tokens lead to, since libllama refused part of it."""
        for link in self._find(cache_salt, tokens, len(tokens))[0]:
            self._forget(link.block)

    def _settle(self) -> None:
        """Take in what the other threads found."""
        while self._writes and self._writes[0].gone.done():
            if gone := set(self._writes.popleft().gone.result()):
                for block_id in gone.difference(block.id for block in self._ram):
                    self._index.discard(block_id)
        while self._unreadable:
            if (block := self._unreadable.popleft()) not in self._ram:
                self._index.discard(block.id)

    def close(self) -> None:
        """Move the RAM tier to disk. What is kept after this goes straight there, and is never dropped for haste."""
        self._closing, self._ram_limit = True, 0
        self._shrink_ram()

    def flush(self) -> None:
        self._writer.submit(lambda: None).result()
