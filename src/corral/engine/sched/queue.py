"""The queue of sequences that wait to run: first come, first served within a tenant, and fair between tenants."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator

from corral.engine.sequence import Sequence


class FairShare:
    """Chooses the tenant to serve next: the one that runs least, and among equals the least recently served."""

    def __init__(self) -> None:
        self._last_served: Counter[str] = Counter()
        self._clock = itertools.count(1)

    def choose(self, waiting: Iterable[str], running: Counter[str]) -> str:
        """Choose one of the `waiting` tenants, given how much each tenant has `running`."""
        return min(waiting, key=lambda tenant: (running[tenant], self._last_served[tenant]))

    def record_served(self, tenant: str) -> None:
        """Record that the tenant has just been served."""
        self._last_served[tenant] = next(self._clock)


class SequenceQueue:
    """The waiting sequences, in a queue for each tenant."""

    def __init__(self) -> None:
        self._queues: dict[str, OrderedDict[Sequence, None]] = {}
        """The queues by tenant, as ordered sets, from which removal is quick. No queue is empty."""
        self._fair_share = FairShare()

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(self._queues.values())

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._queues.get(sequence.tenant, ())

    def __bool__(self) -> bool:
        return bool(self._queues)

    def append(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.tenant, OrderedDict())[sequence] = None

    def prepend(self, sequences: list[Sequence]) -> None:
        """Put sequences at the front of their tenants' queues, keeping their order."""
        for sequence in reversed(sequences):
            self.append(sequence)
            self._queues[sequence.tenant].move_to_end(sequence, last=False)

    def remove(self, sequence: Sequence) -> None:
        del self._queues[sequence.tenant][sequence]
        if not self._queues[sequence.tenant]:
            del self._queues[sequence.tenant]

    def peek(self, admitted: Iterable[Sequence]) -> Sequence:
        """Return the first sequence of the tenant to serve next, given the sequences already `admitted`."""
        tenant, *rivals = self._queues
        if rivals:
            tenant = self._fair_share.choose(self._queues, _count_by_tenant(admitted))
        return next(iter(self._queues[tenant]))

    def record_served(self, tenant: str) -> None:
        """Record that one of the tenant's sequences has started to run."""
        self._fair_share.record_served(tenant)


def _count_by_tenant(admitted: Iterable[Sequence]) -> Counter[str]:
    """Count each tenant's admitted sequences.

    A tenant counts as 0 if none of its sequences can advance, as when they wait for queued negative prompts.
    """
    sequences = list(admitted)
    active = {sequence.tenant for sequence in sequences if sequence.num_uncomputed_tokens}
    return Counter(sequence.tenant for sequence in sequences if sequence.tenant in active)
