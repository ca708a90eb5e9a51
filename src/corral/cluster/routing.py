"""Which replica gets a request: the one that holds most of its prompt, among those that are not overloaded.

What a replica holds is a guess from what it was sent. A wrong guess costs time, and never changes a reply.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from corral.cluster.prefix_affinity import PrefixHashes

Replica = TypeVar("Replica", bound=Hashable)

_MARKS_PER_REPLICA = 8192
_SPARE_REQUESTS = 2


class PrefixAffinity(Generic[Replica]):
    def __init__(self, marks_per_replica: int = _MARKS_PER_REPLICA) -> None:
        self._most_marks = marks_per_replica
        self._marks: dict[Replica, OrderedDict[bytes, None]] = {}
        """The replica that was chosen longest ago comes first, and so does its mark that was used longest ago."""

    def choose(self, trail: PrefixHashes, loads: Mapping[Replica, int]) -> Replica:
        """`loads` has the running requests of each replica that can be chosen. The choice is remembered."""
        most_load = 2 * min(loads.values()) + _SPARE_REQUESTS
        turns = {replica: turn for turn, replica in enumerate(self._marks)}
        chosen = min(
            (replica for replica, load in loads.items() if load <= most_load),
            key=lambda replica: (-self._held(replica, trail), loads[replica], turns.get(replica, -1)),
        )
        self._remember(chosen, trail)
        return chosen

    def keep_only(self, replicas: set[Replica]) -> None:
        self._marks = {replica: marks for replica, marks in self._marks.items() if replica in replicas}

    def _held(self, replica: Replica, trail: PrefixHashes) -> int:
        marks = self._marks.get(replica, ())
        return bisect_left(trail, True, key=lambda mark: mark not in marks)

    def _remember(self, replica: Replica, trail: PrefixHashes) -> None:
        marks = self._marks[replica] = self._marks.pop(replica, OrderedDict())
        # Backwards, so that a trail is forgotten from its end and what remains is always its start.
        for mark in reversed(trail):
            marks[mark] = None
            marks.move_to_end(mark)
        while len(marks) > self._most_marks:
            marks.popitem(last=False)
