"""Decides which models are loaded and whose requests run. It is pure: the time comes in, and actions come out.

Invariants:
- No more than `max_loaded` models have a seat, and memory is granted only from what no other seat holds.
- A model is never stopped while it runs a request.
- Nobody starves. Room goes to the model that has waited longest, and if no model is idle, one of them takes no
  further requests until it is.
- A model that has just loaded keeps its seat for a turn of several load times, so swaps take a bounded share of time.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

_TURN_LOADS, _SHORTEST_TURN_SECONDS = 4, 2.0
# A client that sends one request after another leaves its model idle in between, for less than this.
_PAUSE_SECONDS = 0.5
_LONGEST_BACK_OFF_SECONDS, _FORGIVEN_SECONDS = 30, 120

Phase = Literal["starting", "measured", "loading", "ready", "leaving"]
Reason = Literal["evicted", "expired", "dismissed"]


@dataclass(frozen=True)
class ModelSpec:
    key: str
    keep_alive: float = math.inf


@dataclass(frozen=True)
class MemoryNeed:
    least_bytes: int
    wanted_bytes: int
    ceiling_bytes: int
    """What all models together may take."""


@dataclass(eq=False)
class PendingRequest:
    """One request's claim on a model."""

    model: ModelSpec
    keep_alive: float | None = None
    """Replaces the model's, until it is unloaded."""
    arrived: float = 0.0
    may_shorten_stay: bool = True
    """Off: `keep_alive` holds only if it is the longer."""


C = TypeVar("C", bound=PendingRequest)


@dataclass(eq=False)
class LoadedModel(Generic[C]):
    model: ModelSpec
    started: float
    keep_alive: float
    phase: Phase = "starting"
    need: MemoryNeed = MemoryNeed(0, 0, 0)
    bytes: int = 0
    running: set[C] = field(default_factory=set)
    used: float = 0.0
    turn_ends: float = math.inf
    dismissed: float = math.inf
    """It serves the claims that arrived until then, and leaves."""


@dataclass(frozen=True)
class StartWorker(Generic[C]):
    claim: C
    """The first that waits for the model."""


@dataclass(frozen=True)
class Grant:
    key: str
    bytes: int


@dataclass(frozen=True)
class AdmitRequest(Generic[C]):
    claim: C


@dataclass(frozen=True)
class StopWorker:
    key: str
    reason: Reason


Action = StartWorker[C] | Grant | AdmitRequest[C] | StopWorker


class ModelScheduler(Generic[C]):
    """Call `plan` after each change, and again at `due`."""

    def __init__(self, max_loaded: float) -> None:
        self._max_loaded = max_loaded
        self.seats: dict[str, LoadedModel[C]] = {}
        self.waiting: dict[str, OrderedDict[C, None]] = {}
        """For each model that has any, its claims in the order of their arrival."""
        self._crashes: dict[str, tuple[int, float]] = {}
        """How many in a row, and when the last was."""
        self.due = math.inf

    def add(self, claim: C, now: float) -> None:
        claim.arrived = now
        self.waiting.setdefault(claim.model.key, OrderedDict())[claim] = None

    def remove(self, claim: C, now: float) -> None:
        """It is finished or cancelled."""
        key = claim.model.key
        if (seat := self.seats.get(key)) and claim in seat.running:
            seat.running.remove(claim)
            seat.used = now
        elif claim in self.waiting.get(key, ()):
            del self.waiting[key][claim]
            if not self.waiting[key]:
                del self.waiting[key]

    def measured(self, key: str, need: MemoryNeed) -> None:
        seat = self.seats[key]
        if seat.phase == "starting":
            seat.phase, seat.need = "measured", need

    def loaded(self, key: str, taken_bytes: int, load_seconds: float, now: float) -> None:
        seat = self.seats[key]
        if seat.phase == "loading":
            seat.phase, seat.bytes, seat.used = "ready", taken_bytes, now
            seat.turn_ends = now + max(_TURN_LOADS * load_seconds, _SHORTEST_TURN_SECONDS)

    def dismiss(self, key: str, now: float) -> None:
        if seat := self.seats.get(key):
            seat.dismissed = min(seat.dismissed, now)

    def dying(self, key: str) -> None:
        self.seats[key].phase = "leaving"

    def ended(self, key: str, now: float, *, crashed: bool) -> LoadedModel[C]:
        """Its process is gone. The claims that were waiting still are."""
        if crashed:
            count, last = self._crashes.get(key, (0, now))
            self._crashes[key] = (count + 1 if now - last < _FORGIVEN_SECONDS else 1), now
        return self.seats.pop(key)

    def plan(self, now: float) -> list[Action[C]]:
        self.due = math.inf
        actions: list[Action[C]] = []
        short_since = self._give_room(actions, now)
        leaving = any(seat.phase == "leaving" for seat in self.seats.values())
        crowded = short_since < math.inf and not leaving
        ready = [seat for seat in self.seats.values() if seat.phase == "ready"]
        yielding = None
        if crowded and not any(map(self._is_idle, ready)):
            yielding = min(ready, key=lambda seat: seat.turn_ends, default=None)
        for seat in ready:
            last_call = max(seat.turn_ends, short_since) if seat is yielding else math.inf
            actions += self._admit(seat, min(last_call, seat.dismissed))
        expired = [*self._expire(now)]
        return actions + (expired or ([*self._evict(ready, now)] if crowded else []))

    def _give_room(self, actions: list[Action[C]], now: float) -> float:
        """Gives since when the first model that finds none has waited, or infinity."""
        for key, seat in self.seats.items():
            if seat.phase == "measured" and key in self.waiting:
                if (room := self._room_for(seat)) is None:
                    return seat.started
                seat.phase, seat.bytes = "loading", min(seat.need.wanted_bytes, room)
                actions.append(Grant(key, room))
        firsts = [next(iter(claims)) for key, claims in self.waiting.items() if key not in self.seats]
        for claim in sorted(firsts, key=lambda claim: claim.arrived):
            model = claim.model
            if self._has_come(self._back_off_ends(model.key), now):
                if len(self.seats) >= self._max_loaded:
                    return claim.arrived
                self.seats[model.key] = LoadedModel(model, now, model.keep_alive)
                actions.append(StartWorker(claim))
        return math.inf

    def _room_for(self, seat: LoadedModel[C]) -> int | None:
        """Idle models make way for all that it wants, and busy ones only for the least that it needs."""
        holders = [other for other in self.seats.values() if other.bytes]
        room = seat.need.ceiling_bytes - sum(other.bytes for other in holders)
        if not holders:
            return max(room, seat.need.least_bytes)
        more_to_come = any(other.phase == "leaving" or self._is_idle(other) for other in holders)
        return room if room >= (seat.need.wanted_bytes if more_to_come else seat.need.least_bytes) else None

    def _back_off_ends(self, key: str) -> float:
        count, last = self._crashes.get(key, (0, 0))
        return last + min(2 ** (count - 2), _LONGEST_BACK_OFF_SECONDS) if count > 1 else -math.inf

    def _admit(self, seat: LoadedModel[C], last_call: float) -> Iterator[AdmitRequest[C]]:
        while claims := self.waiting.get(seat.model.key):
            claim = next(iter(claims))
            if claim.arrived > last_call:
                return
            self.remove(claim, claim.arrived)
            seat.running.add(claim)
            if claim.keep_alive is not None and (
                claim.may_shorten_stay or claim.keep_alive > seat.keep_alive
            ):
                seat.keep_alive = claim.keep_alive
            yield AdmitRequest(claim)

    def _expire(self, now: float) -> Iterator[StopWorker]:
        for key, seat in self.seats.items():
            dismissed = seat.dismissed < math.inf
            if seat.phase == "ready":
                if not seat.running and dismissed:
                    yield self._stop(seat, "dismissed")
                elif self._is_idle(seat) and self._has_come(seat.used + seat.keep_alive, now):
                    yield self._stop(seat, "expired")
            # A load goes on without its claims: a client that gave up on a slow one is likely to ask again.
            elif (
                key not in self.waiting
                and seat.phase != "leaving"
                and (dismissed or seat.phase == "measured")
            ):
                yield self._stop(seat, "dismissed")

    def _evict(self, ready: list[LoadedModel[C]], now: float) -> Iterator[StopWorker]:
        seat = min((seat for seat in ready if not seat.running), key=lambda seat: seat.used, default=None)
        if seat and self._has_come(min(seat.used + _PAUSE_SECONDS, seat.turn_ends), now):
            yield self._stop(seat, "evicted")

    def _stop(self, seat: LoadedModel[C], reason: Reason) -> StopWorker:
        seat.phase = "leaving"
        return StopWorker(seat.model.key, reason)

    def _is_idle(self, seat: LoadedModel[C]) -> bool:
        return seat.phase == "ready" and not seat.running and seat.model.key not in self.waiting

    def _has_come(self, moment: float, now: float) -> bool:
        """If it has not, plan again when it does."""
        if moment > now:
            self.due = min(self.due, moment)
        return moment <= now
