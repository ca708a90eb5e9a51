"""The in-memory store of responses that a later request can fetch or continue."""

import json
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import LRUCache

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError


@dataclass(frozen=True)
class StoredResponse:
    """A response with its conversation, encoded as JSON so that its size is known.

    It holds its whole history, so it stays usable when the responses that it continued are evicted.
    """

    response: bytes
    history: bytes
    """The items that came before the response's own."""
    output: dict[str, bytes]
    """The response's own items, by id."""

    @property
    def size_bytes(self) -> int:
        return len(self.response) + len(self.history) + sum(map(len, self.output.values()))


_lock = threading.Lock()
"""Guards the caches, since a large request is converted and answered on a thread."""


class ResponseStore:
    """An LRU cache of responses for each tenant, under one limit for all tenants together."""

    def __init__(self, most_responses: int = 1000, most_bytes: int = 128 << 20) -> None:
        # No entry counts as smaller than this, so the limit on bytes also limits the number of entries.
        min_entry_bytes = most_bytes // most_responses
        self._max_bytes = most_bytes
        self._by_tenant: defaultdict[str, LRUCache[str, StoredResponse]] = defaultdict(
            lambda: LRUCache(most_bytes, lambda entry: max(entry.size_bytes, min_entry_bytes))
        )

    def for_tenant(self, tenant: str = "") -> "TenantStore":
        """Return a tenant's part of the store."""
        with _lock:
            return TenantStore(self._by_tenant[tenant], self._evict)

    def _evict(self) -> None:
        """Evict responses until the store is within its limit.

        The tenant that holds the most loses its least recently used, so that one tenant's flood of requests
        evicts nobody else's conversation.
        """
        caches = self._by_tenant.values()
        while sum(entries.currsize for entries in caches) > self._max_bytes:
            max(caches, key=lambda entries: entries.currsize).popitem()


class TenantStore:
    """One tenant's part of the store."""

    def __init__(self, entries: LRUCache[str, StoredResponse], evict: Callable[[], None]) -> None:
        self._entries, self._evict = entries, evict

    def keep(self, response: Json, history: list[Json]) -> bool:
        """Store a response with the items that came before it. Return False if they exceed the tenant's share."""
        output = {item["id"]: encoding.encode(item) for item in response["output"]}
        entry = StoredResponse(encoding.encode(response), encoding.encode(history), output)
        with _lock:
            if entry.size_bytes <= self._entries.maxsize:
                self._entries[response["id"]] = entry
                self._evict()
            return response["id"] in self._entries

    def response(self, response_id: str) -> Json:
        """Return a stored response."""
        return dict(json.loads(self._entry(response_id).response))

    def conversation(self, response_id: str) -> list[Json]:
        """Return the items up to the end of a stored response, for a request that continues it."""
        entry = self._entry(response_id, status=400, code="previous_response_not_found")
        return [*json.loads(entry.history), *map(json.loads, entry.output.values())]

    def item(self, item_id: str) -> Json:
        """Return one output item of a stored response."""
        with _lock:
            entry = self._entries.get(_response_id(item_id))
        if not entry or item_id not in entry.output:
            raise _not_stored("item", item_id, 404)
        return dict(json.loads(entry.output[item_id]))

    def delete(self, response_id: str) -> None:
        self._entry(response_id)
        with _lock:
            self._entries.pop(response_id, None)

    def _entry(self, response_id: str, *, status: int = 404, code: str | None = None) -> StoredResponse:
        with _lock:
            if entry := self._entries.get(response_id):
                return entry
        raise _not_stored("response", response_id, status, code)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Make the id of an output item. It contains the response's id, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _response_id(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def _not_stored(kind: str, name: str, status: int, code: str | None = None) -> HttpError:
    remedy = "Only recent ones are, until the server stops: send the whole history as input."
    return HttpError(status, f"No {kind} {name!r} is stored. {remedy}", code)
