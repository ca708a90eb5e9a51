"""Prefix-aware routing: a request goes to the replica that holds most of its prompt, unless that is overloaded.

Prompts are compared by cumulative hashes of their text, so nothing is tokenized. What a replica holds is inferred
from what it was sent. A wrong inference costs time, and never changes a reply.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from hashlib import blake2b
from typing import Generic, TypeVar

import msgspec

from corral.core.requests import Chat, Generate, Infill, MultimodalPrompt, Prompt, Request
from corral.runtime import ipc

PrefixHashes = list[bytes]
"""Hashes of ever longer prefixes of a prompt, and of its cache salt. Prompts share hashes while they share text."""

# A shorter prefix is not worth a detour. Later hashes lie ever further apart, so a megabyte has under a hundred.
_FIRST_HASH_BYTES = 256
_GROWTH = 1.125
# Otherwise one chat of thousands of turns would push all others out of a replica's hashes.
_MOST_HASHES = 512
_END_OF_TURN = b""

Replica = TypeVar("Replica", bound=Hashable)

_HASHES_PER_REPLICA = 8192
# A replica is overloaded if it has more than twice the requests of the least busy one, and this many more.
_SPARE_REQUESTS = 2


class PrefixAffinity(Generic[Replica]):
    """Chooses replicas, and remembers which prefixes it has sent to each."""

    def __init__(self, hashes_per_replica: int = _HASHES_PER_REPLICA) -> None:
        self._most_hashes = hashes_per_replica
        self._known: dict[Replica, OrderedDict[bytes, None]] = {}
        """The hashes that each replica was sent. Both the replicas and their hashes are in LRU order."""

    def choose(self, hashes: PrefixHashes, loads: Mapping[Replica, int]) -> Replica:
        """Choose a replica for a prompt, and remember that. `loads` has the running requests of each candidate."""
        most_load = 2 * min(loads.values()) + _SPARE_REQUESTS
        ranks = {replica: rank for rank, replica in enumerate(self._known)}
        chosen = min(
            (replica for replica, load in loads.items() if load <= most_load),
            key=lambda replica: (-self._held(replica, hashes), loads[replica], ranks.get(replica, -1)),
        )
        self._remember(chosen, hashes)
        return chosen

    def keep_only(self, replicas: set[Replica]) -> None:
        self._known = {replica: known for replica, known in self._known.items() if replica in replicas}

    def _held(self, replica: Replica, hashes: PrefixHashes) -> int:
        """Count the leading hashes of a prompt that a replica holds."""
        known = self._known.get(replica, ())
        return bisect_left(hashes, True, key=lambda digest: digest not in known)

    def _remember(self, replica: Replica, hashes: PrefixHashes) -> None:
        known = self._known[replica] = self._known.pop(replica, OrderedDict())
        # This goes backwards, so that a prompt is forgotten from its end and what remains is always its start.
        for digest in reversed(hashes):
            known[digest] = None
            known.move_to_end(digest)
        while len(known) > self._most_hashes:
            known.popitem(last=False)


def prefix_hashes(request: Request) -> PrefixHashes:
    """Hash the prefixes of a request's first prompt. The list is empty if the request uses no prefix cache."""
    if not (isinstance(request, Generate) and request.prompts):
        return []
    digest = blake2b(blake2b(request.cache_salt.encode()).digest(), digest_size=8)
    hashes: PrefixHashes = []
    read, next_at = 0, _FIRST_HASH_BYTES
    for piece in _pieces(request.prompts[0]):
        if piece == _END_OF_TURN:
            hashes.append(digest.digest())
        rest = memoryview(piece)
        while len(rest) >= (missing := next_at - read):
            digest.update(rest[:missing])
            hashes.append(digest.digest())
            rest, read, next_at = rest[missing:], next_at, int(next_at * _GROWTH)
        digest.update(rest)
        read += len(rest)
    return hashes[:_MOST_HASHES]


def _pieces(prompt: Prompt) -> Iterator[bytes]:
    match prompt:
        case Chat():
            yield from _leaves([prompt.options.tools, prompt.earlier])
            for message in prompt.messages:
                yield from _leaves(message)
                if message.get("role") != "system":  # A short system prompt is common to many conversations.
                    yield _END_OF_TURN
        case Infill(prefix, suffix, files):
            yield from _leaves([files, prefix, suffix])
        case MultimodalPrompt(parts):
            yield from _leaves(parts)
        case _:
            yield from _leaves(prompt)


def _leaves(value: object) -> Iterator[bytes]:
    """Yield the bytes of each value inside `value`.

    No length comes before them, since that would part two texts that only end differently.
    """
    match value:
        case dict():
            yield from _leaves([value[key] for key in sorted(value)])
        case [int(), *_]:  # These are tokens, which are too many to take one by one.
            yield msgspec.json.encode(value)[:-1]
        case list() | tuple():
            for part in value:
                yield from _leaves(part)
        case str():
            yield value.encode(errors="surrogatepass") or b"\0"
        case _:
            yield ipc.pack(value)
