"""The sequences that wait to run. Each tenant's go in order of arrival, and the tenants take turns."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator

from corral.engine.sequence import Sequence


class FairShare:
    """The tenant that runs least goes next, and of equals the one whose last turn is longest ago."""

    def __init__(self) -> None:
        self._last_turns: Counter[str] = Counter()
        self._turns = itertools.count(1)

    def next(self, waiting: Iterable[str], running: Counter[str]) -> str:
        return min(waiting, key=lambda tenant: (running[tenant], self._last_turns[tenant]))

    def end_turn(self, tenant: str) -> None:
        self._last_turns[tenant] = next(self._turns)


class RequestQueue:
    def __init__(self) -> None:
        self._queues: dict[str, deque[Sequence]] = {}
        """None is empty."""
        self._order = FairShare()

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(self._queues.values())

    def append(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.tenant, deque()).append(sequence)

    def put_back(self, sequences: list[Sequence]) -> None:
        """Ahead of their tenants' others."""
        for sequence in reversed(sequences):
            self._queues.setdefault(sequence.tenant, deque()).appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._queues[sequence.tenant].remove(sequence)
        if not self._queues[sequence.tenant]:
            del self._queues[sequence.tenant]

    def first(self, placed: Iterable[Sequence]) -> Sequence:
        """Of the tenant whose turn it is, given those that are `placed`."""
        tenant, *rivals = self._queues
        if rivals:
            tenant = self._order.next(self._queues, _holdings(placed))
        return self._queues[tenant][0]

    def end_turn(self, tenant: str) -> None:
        self._order.end_turn(tenant)


def _holdings(placed: Iterable[Sequence]) -> Counter[str]:
    """By tenant. One whose sequences all sit out, as for a negative prompt that waits, holds nothing of use."""
    sequences = list(placed)
    active = {sequence.tenant for sequence in sequences if sequence.num_uncomputed_tokens}
    return Counter(sequence.tenant for sequence in sequences if sequence.tenant in active)
