"""Brings offloaded prefixes back: fetches their blocks while a sequence waits, and loads them once it has a slot.

A sequence computes nothing while its slot is being loaded. It may leave at any point, and its slot then keeps the
blocks that have arrived.
"""

from collections import deque
from concurrent.futures import Future

from corral.engine.kv_cache.offload import OffloadCache
from corral.engine.kv_cache.ops import KVBlock
from corral.engine.kv_cache.prefix_cache import PrefixCache, PrefixMatch
from corral.engine.sequence import Sequence


class PrefixLoader:
    """The offloaded blocks that are on their way to each sequence."""

    def __init__(self, offload_cache: OffloadCache | None) -> None:
        self._offload_cache = offload_cache
        self._fetches: dict[Sequence, Future[list[KVBlock]]] = {}
        """The blocks that are being fetched for each waiting sequence."""
        self.loading: dict[Sequence, deque[KVBlock]] = {}
        """The fetched blocks that are still to be loaded into the slot of each running sequence."""

    def fetch(self, sequence: Sequence, match: PrefixMatch) -> None:
        """Start to fetch the blocks that extend a waiting sequence's match, if there are any."""
        if sequence in self._fetches or sequence.exclusive or not self._offload_cache:
            return
        fetch = self._offload_cache.fetch(
            sequence.cache_salt,
            sequence.tokens,
            start=match.length,
            held=match.shared,
            limit=sequence.logits_start,
            keep=sequence.last_user_boundary,
        )
        if fetch:
            self._fetches[sequence] = fetch

    def is_fetching(self, sequence: Sequence) -> bool:
        """Whether a sequence's blocks are still being read from disk."""
        return sequence in self._fetches and not self._fetches[sequence].done()

    def begin_load(self, sequence: Sequence, match: PrefixMatch) -> PrefixMatch:
        """Queue the fetched blocks of a sequence that starts, and return the match that its slot must hold for them.

        The blocks are dropped if a change of the prefix cache has made them useless.
        """
        fetch = self._fetches.pop(sequence, None)
        if not (blocks := fetch.result() if fetch else []):
            return match
        last = blocks[-1]
        if blocks[0].start > match.shared or last.start + len(last.tokens) <= match.length:
            return match
        self.loading[sequence] = deque(blocks)
        return match.up_to_offloaded(last.start) if last.is_checkpoint else match

    def load(self, cache: PrefixCache, max_tokens: int) -> None:
        """Load about `max_tokens` of the queued blocks into their slots."""
        for sequence, blocks in list(self.loading.items()):
            slot = sequence.slot
            assert slot
            reusable, before = sequence.tokens[: sequence.logits_start], slot.length
            while blocks and max_tokens > 0:
                max_tokens -= len(blocks[0].tokens)
                cache.load(slot, blocks.popleft(), reusable)
            if not blocks:
                del self.loading[sequence]
                cache.rewind(slot, slot.length)
            if sequence.num_cached_tokens == before and not sequence.prefill_done:
                sequence.num_cached_tokens = slot.length

    def discard(self, sequence: Sequence) -> None:
        """Forget the blocks of a sequence that leaves."""
        self._fetches.pop(sequence, None)
        self.loading.pop(sequence, None)
