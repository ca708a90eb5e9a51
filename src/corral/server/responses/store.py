"""Responses that a later request can continue. They are kept in memory, and the least recently used goes first."""

import json
from collections import OrderedDict
from dataclasses import dataclass

from corral.server import wire
from corral.server.failures import HttpError
from corral.server.wire import Json

Key = tuple[str, str]
"""A tenant and a response's id."""


@dataclass(frozen=True)
class _Entry:
    """Encoded, so that its size is known. It holds its whole history, so it outlives those that it continued."""

    response: bytes
    history: bytes
    output: dict[str, bytes]

    @property
    def size(self) -> int:
        return len(self.response) + len(self.history) + sum(map(len, self.output.values()))


class Store:
    def __init__(self, most_responses: int = 1000, most_bytes: int = 128 << 20) -> None:
        self._most_responses, self._most_bytes = most_responses, most_bytes
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()
        self._bytes = 0

    def shelf(self, tenant: str = "") -> "Shelf":
        return Shelf(self, tenant)

    def put(self, key: Key, entry: _Entry) -> bool:
        if entry.size > self._most_bytes:
            return False
        self._entries[key] = entry
        self._bytes += entry.size
        while len(self._entries) > self._most_responses or self._bytes > self._most_bytes:
            self.remove(next(iter(self._entries)))
        return True

    def get(self, key: Key) -> _Entry | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def remove(self, key: Key) -> None:
        self._bytes -= self._entries.pop(key).size


@dataclass(frozen=True)
class Shelf:
    """One tenant's part of the store."""

    _store: Store
    _tenant: str

    def keep(self, response: Json, history: list[Json]) -> bool:
        """`history` is the items before the response's own. False if they are larger than the whole store."""
        output = {item["id"]: wire.encode(item) for item in response["output"]}
        entry = _Entry(wire.encode(response), wire.encode(history), output)
        return self._store.put((self._tenant, response["id"]), entry)

    def response(self, response_id: str) -> Json:
        return dict(json.loads(self._entry(response_id).response))

    def conversation(self, response_id: str) -> list[Json]:
        entry = self._entry(response_id, 400, "previous_response_not_found")
        return [*json.loads(entry.history), *map(json.loads, entry.output.values())]

    def item(self, item_id: str) -> Json:
        entry = self._store.get((self._tenant, _response_id(item_id)))
        if not entry or item_id not in entry.output:
            raise _missing("item", item_id, 404)
        return dict(json.loads(entry.output[item_id]))

    def delete(self, response_id: str) -> None:
        self._entry(response_id)
        self._store.remove((self._tenant, response_id))

    def _entry(self, response_id: str, status: int = 404, code: str | None = None) -> _Entry:
        if entry := self._store.get((self._tenant, response_id)):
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
