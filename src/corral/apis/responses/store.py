"""Responses that a later request can continue. They are kept in memory, and the least recently used goes first."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from cachetools import LRUCache

from corral.apis.common import encoding
from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError


@dataclass(frozen=True)
class StoredResponse:
    """Encoded, so that its size is known. It holds its whole history, so it outlives those that it continued."""

    response: bytes
    history: bytes
    output: dict[str, bytes]

    @property
    def size(self) -> int:
        return len(self.response) + len(self.history) + sum(map(len, self.output.values()))


class ResponseStore:
    def __init__(self, most_responses: int = 1000, most_bytes: int = 128 << 20) -> None:
        least = most_bytes // most_responses  # Counting each as this large at least bounds their number too.
        self._most_bytes = most_bytes
        self._by_tenant: defaultdict[str, LRUCache[str, StoredResponse]] = defaultdict(
            lambda: LRUCache(most_bytes, lambda entry: max(entry.size, least))
        )

    def shelf(self, tenant: str = "") -> "TenantStore":
        return TenantStore(self._by_tenant[tenant], self._trim)

    def _trim(self) -> None:
        """The tenant that holds most makes room, so that its flood pushes out nobody else's conversation."""
        shelves = self._by_tenant.values()
        while sum(entries.currsize for entries in shelves) > self._most_bytes:
            max(shelves, key=lambda entries: entries.currsize).popitem()


class TenantStore:
    """One tenant's part of the store."""

    def __init__(self, entries: LRUCache[str, StoredResponse], trim: Callable[[], None]) -> None:
        self._entries, self._trim = entries, trim

    def keep(self, response: Json, history: list[Json]) -> bool:
        """`history` is the items before the response's own. False if they are more than the tenant's share."""
        output = {item["id"]: encoding.encode(item) for item in response["output"]}
        entry = StoredResponse(encoding.encode(response), encoding.encode(history), output)
        if entry.size <= self._entries.maxsize:
            self._entries[response["id"]] = entry
            self._trim()
        return response["id"] in self._entries

    def response(self, response_id: str) -> Json:
        return dict(json.loads(self._entry(response_id).response))

    def conversation(self, response_id: str) -> list[Json]:
        entry = self._entry(response_id, 400, "previous_response_not_found")
        return [*json.loads(entry.history), *map(json.loads, entry.output.values())]

    def item(self, item_id: str) -> Json:
        entry = self._entries.get(_response_id(item_id))
        if not entry or item_id not in entry.output:
            raise _missing("item", item_id, 404)
        return dict(json.loads(entry.output[item_id]))

    def delete(self, response_id: str) -> None:
        self._entry(response_id)
        del self._entries[response_id]

    def _entry(self, response_id: str, status: int = 404, code: str | None = None) -> StoredResponse:
        if entry := self._entries.get(response_id):
            return entry
        raise _missing("response", response_id, status, code)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It holds its response's id, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def _response_id(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def _missing(kind: str, name: str, status: int, code: str | None = None) -> HttpError:
    remedy = "Only recent ones are, until the server stops: send the whole history as input."
    return HttpError(status, f"No {kind} {name!r} is stored. {remedy}", code)
