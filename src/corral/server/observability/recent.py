"""The last requests of each tenant, for the web page's Activity tab."""

import heapq
from collections import defaultdict, deque
from itertools import chain

from msgspec.structs import asdict

from corral.apis.common.encoding import Json
from corral.server.caller import Caller
from corral.server.observability.records import RequestRecord

_KEPT = 50


class RecentRequests:
    """The last requests of each tenant."""

    def __init__(self, *, shared_cache: bool) -> None:
        self._shared_cache = shared_cache
        self._by_tenant: defaultdict[str, deque[RequestRecord]] = defaultdict(lambda: deque(maxlen=_KEPT))

    def add(self, record: RequestRecord) -> None:
        if record.caller:
            self._by_tenant[record.caller.tenant].append(record)

    def rows(self, reader: Caller) -> list[Json]:
        """List what `reader` may see, newest first. An admin sees every tenant's requests, but none of their text."""
        lists = self._by_tenant.values() if reader.admin else [self._by_tenant.get(reader.tenant, ())]
        newest = heapq.nlargest(_KEPT, chain(*lists), key=lambda record: record.at)
        return [self._row(record, reader) for record in newest]

    def _row(self, record: RequestRecord, reader: Caller) -> Json:
        assert record.caller
        row = asdict(record)
        work = row.pop("work")
        departure = work.departure
        row |= {
            "caller": record.caller.name,
            "departure": departure,
            **asdict(work.usage),
            **work.seconds_by_stage,
        }
        is_own = record.caller.tenant == reader.tenant
        if not is_own:
            row["error"] = None
        # In a cache that tenants share, the prefix may be another's.
        if departure and (not is_own or (self._shared_cache and reader.tenant)):
            row["departure"] = {"token": departure.token}
        return row
