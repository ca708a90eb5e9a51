"""A prompt as a trail of marks. Two prompts share marks for as long as they share text, and nothing is tokenised."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from hashlib import blake2b
from typing import Generic, TypeVar

import msgspec

from corral.core.requests import Chat, Generate, Infill, MultimodalPrompt, Prompt, Request
from corral.runtime import ipc

PrefixHashes = list[bytes]
"""Each mark is a hash of the tenant and of all that comes before it."""

# Less is not worth a detour. Later marks lie ever further apart, so that a megabyte has under a hundred.
_FIRST_MARK_BYTES = 256
_GROWTH = 1.125
# Or one chat of thousands of turns would push all others out of a replica's marks.
_MOST_MARKS = 512
_END_OF_TURN = b""


def prefix_hashes(request: Request) -> PrefixHashes:
    """Empty if the request reuses no prefix."""
    if not (isinstance(request, Generate) and request.prompts):
        return []
    digest = blake2b(blake2b(request.cache_salt.encode()).digest(), digest_size=8)
    trail: PrefixHashes = []
    read, next_mark = 0, _FIRST_MARK_BYTES
    for piece in _pieces(request.prompts[0]):
        if piece == _END_OF_TURN:
            trail.append(digest.digest())
        rest = memoryview(piece)
        while len(rest) >= (missing := next_mark - read):
            digest.update(rest[:missing])
            trail.append(digest.digest())
            rest, read, next_mark = rest[missing:], next_mark, int(next_mark * _GROWTH)
        digest.update(rest)
        read += len(rest)
    return trail[:_MOST_MARKS]


def _pieces(prompt: Prompt) -> Iterator[bytes]:
    match prompt:
        case Chat():
            yield from _leaves([prompt.options.tools, prompt.earlier])
            for message in prompt.messages:
                yield from _leaves(message)
                if message.get("role") != "system":  # A short one is common to many conversations.
                    yield _END_OF_TURN
        case Infill(prefix, suffix, files):
            yield from _leaves([files, prefix, suffix])
        case MultimodalPrompt(parts):
            yield from _leaves(parts)
        case _:
            yield from _leaves(prompt)


def _leaves(value: object) -> Iterator[bytes]:
    """With no lengths before them, which would part two texts that only end differently."""
    match value:
        case dict():
            yield from _leaves([value[key] for key in sorted(value)])
        case [int(), *_]:  # Tokens, which are too many to take one by one.
            yield msgspec.json.encode(value)[:-1]
        case list() | tuple():
            for part in value:
                yield from _leaves(part)
        case str():
            yield value.encode() or b"\0"
        case _:
            yield ipc.pack(value)


# MERGED: Which replica gets a request: the one that holds most of its prompt, among those that are not overloaded.
# MERGED:
# MERGED: What a replica holds is a guess from what it was sent. A wrong guess costs time, and never changes a reply.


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
