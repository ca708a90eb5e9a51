"""Plugs `PrefixAffinity` into Ray Serve, in place of its own choice of a replica."""

import asyncio
from collections import Counter
from typing import Any, NamedTuple

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from corral.cluster.prefix_affinity import PrefixAffinity

# Ray asks again if a replica does not answer within a short time, which a busy machine may well miss once.
_TRIES_PER_REPLICA = 4
# Ray tells nothing of a request that is cancelled before it is sent.
_OFFER_SECONDS = 10


class _Place(NamedTuple):
    """The replica to which a request has been offered."""

    replica: ReplicaID
    tries: int
    expiry: asyncio.TimerHandle


class PrefixRouter(RequestRouter):
    """Ray Serve's request router for the replicas. It runs in the ingress, on one event loop."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._affinity: PrefixAffinity[ReplicaID] = PrefixAffinity()
        self._loads: Counter[ReplicaID] = Counter()
        """Each replica's requests, counted from the moment of the choice. Ray's own counts lag behind a burst."""
        self._places: dict[str, _Place] = {}

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest
    ) -> list[list[RunningReplica]]:
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        request_id = pending_request.metadata.internal_request_id
        last = self._leave(request_id)
        if last and last.replica in replicas and last.tries < _TRIES_PER_REPLICA:
            chosen, tries = last.replica, last.tries + 1
        else:
            untried = [one for one in replicas if not last or one != last.replica] or replicas
            loads = {one: self._loads[one] for one in untried}
            chosen, tries = self._affinity.choose(pending_request.kwargs.get("hashes", []), loads), 1
        expiry = asyncio.get_running_loop().call_later(_OFFER_SECONDS, self._leave, request_id)
        self._places[request_id] = _Place(chosen, tries, expiry)
        self._loads[chosen] += 1
        pending_request.routing_context.should_backoff = True
        return [[replicas[chosen]]]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        if place := self._places.get(pending_request.metadata.internal_request_id):
            place.expiry.cancel()

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        # One that a replica turned away may have its next place by now.
        if (place := self._places.get(internal_request_id)) and place.replica == replica_id:
            self._leave(internal_request_id)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._affinity.keep_only({replica.replica_id for replica in replicas})
        self._loads = +self._loads  # Drops the zeros, and so the replicas that are gone.

    def _leave(self, request_id: str) -> _Place | None:
        if place := self._places.pop(request_id, None):
            place.expiry.cancel()
            self._loads[place.replica] -= 1
        return place
