"""Decides which models are loaded and whose requests run. It is pure: the time comes in, and actions come out.

Invariants:
- At most `max_loaded` models have memory, which is granted only from what no other model holds. One more may have a
  worker, which measures a load with new settings before anything is evicted for it or on its account.
- Models load on a GPU one at a time, since each plans by the memory that it finds free there.
- A model is never stopped while it runs a request.
- A model that is to be replaced stays until its successor is known to fit, and then makes way before any other does.
- No model starves. Room goes to the model that has waited longest. If no loaded model is idle, one of them stops
  admitting requests until it is.
- A model that has just loaded stays for a time slice of several load times, so swapping takes a bounded share of the
  time.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

from corral.core.model_info import MemoryNeed

# A time slice lasts this many times as long as the load did, and at least this many seconds.
_SLICE_LOADS, _SHORTEST_SLICE_SECONDS = 4, 2.0
# A model is not evicted until it has been idle this long, which outlasts the gap between one client's requests.
_IDLE_GRACE_SECONDS = 0.5
# A model that wants less than this share of what others hold of a GPU does not evict them from it.
_SMALL_MODEL_SHARE = 0.125
# A model that keeps crashing is restarted with a growing delay, until it has gone this long without a crash.
_LONGEST_BACK_OFF_SECONDS, _FORGIVEN_SECONDS = 30, 120

Phase = Literal["starting", "measured", "loading", "ready", "leaving"]
"""The life of a worker. A `measured` one has estimated its memory, and waits until that is granted."""
Reason = Literal["evicted", "expired", "dismissed"]


@dataclass(frozen=True)
class ModelSpec:
    """A model as the scheduler knows it. Requests with the same `key` can share one worker."""

    key: str
    keep_alive: float = math.inf


@dataclass(eq=False)
class PendingRequest:
    """A request that waits for a model, or runs on it."""

    model: ModelSpec
    keep_alive: float | None = None
    """Replaces the model's own `keep_alive`, until the model is unloaded."""
    arrived: float = 0.0
    may_shorten_keep_alive: bool = True
    """If false, `keep_alive` applies only when it is longer than the model's."""
    is_trial: bool = False
    """Whether this is a load with new settings, which may well be refused."""
    replaces: str | None = None
    """The key of the model that this request's is to succeed."""


R = TypeVar("R", bound=PendingRequest)


@dataclass(eq=False)
class LoadedModel(Generic[R]):
    """A model that has a worker, from the start of the process to its end."""

    model: ModelSpec
    started: float
    keep_alive: float
    is_trial: bool = False
    """Whether the worker was started for a load with new settings."""
    phase: Phase = "starting"
    need: MemoryNeed = field(default_factory=lambda: MemoryNeed(0, 0, 0))
    bytes: int = 0
    """The RAM that counts against the budget: first the grant, and then what the load took."""
    gpu_needs: Mapping[str, MemoryNeed] = field(default_factory=dict)
    gpu_bytes: Mapping[str, int] = field(default_factory=dict)
    """The memory that it holds of each GPU, by the GPU's id. It is empty until the model is loaded."""
    running: set[R] = field(default_factory=set)
    used: float = 0.0
    """When its last request ended."""
    slice_ends: float = math.inf
    """When its time slice ends, after which it can be made to yield to a waiting model."""
    retired_at: float = math.inf
    """When it was told to leave. It first serves the requests that had arrived by then."""

    @property
    def may_soon_be_gone(self) -> bool:
        """Whether the worker is ending, or is measuring new settings that may well be refused."""
        return self.phase == "leaving" or (self.phase == "starting" and self.is_trial)


@dataclass(frozen=True)
class StartWorker(Generic[R]):
    """Start a worker for a model."""

    request: R
    """The first request that waits for the model."""


@dataclass(frozen=True)
class Grant:
    """Let a worker that has estimated its memory load the model within `bytes`."""

    key: str
    bytes: int


@dataclass(frozen=True)
class AdmitRequest(Generic[R]):
    """Send a request to its worker."""

    request: R


@dataclass(frozen=True)
class StopWorker:
    """Stop a worker that runs no request."""

    key: str
    reason: Reason
    room_for: str | None = field(default=None, compare=False)
    """The key of the model for which it is evicted."""


@dataclass(frozen=True)
class _Shortage(Generic[R]):
    """The first model that has no room."""

    key: str | None = None
    since: float = math.inf
    in_the_way: list[LoadedModel[R]] = field(default_factory=list)


Action = StartWorker[R] | Grant | AdmitRequest[R] | StopWorker


class ModelScheduler(Generic[R]):
    """The state of all models and their queues. Call `schedule` after each change, and again at the time `due`."""

    def __init__(self, max_loaded: float) -> None:
        self._max_loaded = max_loaded
        self.models: dict[str, LoadedModel[R]] = {}
        self.waiting: dict[str, OrderedDict[R, None]] = {}
        """The waiting requests of each model that has any, in order of arrival."""
        self._crashes: dict[str, tuple[int, float]] = {}
        """For each model, the number of crashes in a row and the time of the last."""
        self.due = math.inf

    def add(self, request: R, now: float) -> None:
        request.arrived = now
        self.waiting.setdefault(request.model.key, OrderedDict())[request] = None

    def remove(self, request: R, now: float) -> None:
        """Forget a request that has finished or was cancelled."""
        key = request.model.key
        if (loaded := self.models.get(key)) and request in loaded.running:
            loaded.running.remove(request)
            loaded.used = now
        elif request in self.waiting.get(key, ()):
            del self.waiting[key][request]
            if not self.waiting[key]:
                del self.waiting[key]

    def measured(self, key: str, need: MemoryNeed, gpu_needs: Mapping[str, MemoryNeed] = {}) -> None:
        """Record a worker's estimate of its RAM, and of its memory on each GPU."""
        loaded = self.models[key]
        if loaded.phase == "starting":
            loaded.phase, loaded.need, loaded.gpu_needs = "measured", need, gpu_needs

    def loaded(
        self, key: str, taken_bytes: int, load_seconds: float, now: float, gpu_bytes: Mapping[str, int] = {}
    ) -> None:
        """Record that a model has loaded, and start its time slice."""
        loaded = self.models[key]
        if loaded.phase == "loading":
            loaded.phase, loaded.bytes, loaded.used = "ready", taken_bytes, now
            loaded.gpu_bytes = gpu_bytes
            loaded.slice_ends = now + max(_SLICE_LOADS * load_seconds, _SHORTEST_SLICE_SECONDS)

    def retire(self, key: str, now: float) -> None:
        """Have a model unloaded once it has served the requests that have arrived."""
        if loaded := self.models.get(key):
            loaded.retired_at = min(loaded.retired_at, now)

    def dying(self, key: str) -> None:
        """Admit no more requests to a worker whose process is ending."""
        self.models[key].phase = "leaving"

    def ended(self, key: str, now: float, *, crashed: bool) -> LoadedModel[R]:
        """Record that a worker's process is gone. The requests that waited for its model go on waiting."""
        if crashed:
            count, last = self._crashes.get(key, (0, now))
            self._crashes[key] = (count + 1 if now - last < _FORGIVEN_SECONDS else 1), now
        return self.models.pop(key)

    def schedule(self, now: float) -> list[Action[R]]:
        """Return the actions that are due now."""
        self.due = math.inf
        actions: list[Action[R]] = []
        shortage = self._grant_room(actions, now)
        in_the_way = shortage.in_the_way
        if any(loaded.may_soon_be_gone for loaded in in_the_way):
            in_the_way = []
        in_the_way = [loaded for loaded in in_the_way if loaded.phase == "ready"]
        yielding = None
        if not any(map(self._is_idle, in_the_way)):
            yielding = min(in_the_way, key=lambda loaded: loaded.slice_ends, default=None)
        for loaded in self.models.values():
            if loaded.phase == "ready":
                cutoff = max(loaded.slice_ends, shortage.since) if loaded is yielding else math.inf
                actions += self._admit(loaded, min(cutoff, loaded.retired_at))
        expired = [*self._expire(now)]
        return actions + (expired or [*self._evict(in_the_way, shortage.key, now)])

    def _grant_room(self, actions: list[Action[R]], now: float) -> _Shortage[R]:
        """Start workers and grant memory, up to the first model for which there is no room."""
        for key, loaded in self.models.items():
            if loaded.phase == "measured" and key in self.waiting:
                in_the_way, replaced = self._in_the_way_of(loaded), self._replaced_by(key)
                if replaced and (in_the_way or not replaced.running):
                    in_the_way = [replaced]
                if in_the_way:
                    return _Shortage(key, loaded.started, in_the_way)
                # A model that is alone may be left to paging.
                room = max(self._ram_room(loaded), loaded.need.least_bytes)
                loaded.phase, loaded.bytes = "loading", min(loaded.need.wanted_bytes, room)
                actions.append(Grant(key, room))
        firsts = [next(iter(requests)) for key, requests in self.waiting.items() if key not in self.models]
        for request in sorted(firsts, key=lambda request: request.arrived):
            model = request.model
            if self._is_due(self._back_off_ends(model.key), now):
                if len(self.models) > self._max_loaded:  # The trial that is being measured comes first.
                    break
                if len(self.models) == self._max_loaded and not request.is_trial:
                    return _Shortage(model.key, request.arrived, [*self.models.values()])
                self.models[model.key] = LoadedModel(model, now, model.keep_alive, request.is_trial)
                actions.append(StartWorker(request))
        return _Shortage()

    def _replaced_by(self, key: str) -> LoadedModel[R] | None:
        """Return the loaded model that a waiting one is to succeed."""
        replaced = self.models.get(next(iter(self.waiting[key])).replaces or "")
        return replaced if replaced and replaced.phase in ("ready", "leaving") else None

    def _ram_room(self, loaded: LoadedModel[R]) -> int:
        """Return the RAM that the other models leave for one that has yet to be granted any."""
        return loaded.need.ceiling_bytes - sum(other.bytes for other in self.models.values())

    def _in_the_way_of(self, loaded: LoadedModel[R]) -> list[LoadedModel[R]]:
        """Return the models that this one should wait for: by `max_loaded`, or else for the GPUs, or else for RAM.

        In RAM, idle models make way for all that a model wants, and busy ones only for the least that it needs.
        """
        *earlier, newest = self.models.values()
        if loaded is newest and len(earlier) >= self._max_loaded:
            return earlier
        holders = [other for other in self.models.values() if other.bytes]
        room = self._ram_room(loaded)
        for gpu, need in loaded.gpu_needs.items():
            could_be_in_ram = room >= loaded.need.wanted_bytes + need.wanted_bytes
            if in_the_way := self._in_the_way_on(gpu, need, could_be_in_ram=could_be_in_ram):
                return in_the_way
        more_to_come = any(other.phase == "leaving" or self._is_idle(other) for other in holders)
        return (
            [] if room >= (loaded.need.wanted_bytes if more_to_come else loaded.need.least_bytes) else holders
        )

    def _in_the_way_on(self, gpu: str, need: MemoryNeed, *, could_be_in_ram: bool) -> list[LoadedModel[R]]:
        """Return the models that hold memory of a GPU which a model should wait for.

        Busy models make way too, since a model that was placed beside them would stay slow after they had left. But
        a small one, such as an embedder, takes what is free instead of unloading a large one at every request.
        """
        others = self.models.values()
        if loading := [other for other in others if other.phase == "loading" and gpu in other.gpu_needs]:
            return loading
        holders = [other for other in others if other.gpu_bytes.get(gpu)]
        held_bytes = sum(other.gpu_bytes[gpu] for other in holders)
        is_small = could_be_in_ram and need.wanted_bytes < held_bytes * _SMALL_MODEL_SHARE
        room = max(need.ceiling_bytes - held_bytes, 0)
        return [] if room >= (need.least_bytes if is_small else need.wanted_bytes) else holders

    def _back_off_ends(self, key: str) -> float:
        count, last = self._crashes.get(key, (0, 0))
        return last + min(2 ** (count - 2), _LONGEST_BACK_OFF_SECONDS) if count > 1 else -math.inf

    def _admit(self, loaded: LoadedModel[R], cutoff: float) -> Iterator[AdmitRequest[R]]:
        while requests := self.waiting.get(loaded.model.key):
            request = next(iter(requests))
            if request.arrived > cutoff:
                return
            self.remove(request, request.arrived)
            loaded.running.add(request)
            if request.keep_alive is not None and (
                request.may_shorten_keep_alive or request.keep_alive > loaded.keep_alive
            ):
                loaded.keep_alive = request.keep_alive
            yield AdmitRequest(request)

    def _expire(self, now: float) -> Iterator[StopWorker]:
        for key, loaded in self.models.items():
            is_retired = loaded.retired_at < math.inf
            if loaded.phase == "ready":
                if not loaded.running and is_retired:
                    yield self._stop(loaded, "dismissed")
                elif self._is_idle(loaded) and self._is_due(loaded.used + loaded.keep_alive, now):
                    yield self._stop(loaded, "expired")
            # A load goes on without its requests: a client that gave up on a slow one is likely to ask again.
            elif (
                key not in self.waiting
                and loaded.phase != "leaving"
                and (is_retired or loaded.phase == "measured")
            ):
                yield self._stop(loaded, "dismissed")

    def _evict(self, ready: list[LoadedModel[R]], room_for: str | None, now: float) -> Iterator[StopWorker]:
        loaded = min(
            (loaded for loaded in ready if not loaded.running), key=lambda loaded: loaded.used, default=None
        )
        if loaded and self._is_due(min(loaded.used + _IDLE_GRACE_SECONDS, loaded.slice_ends), now):
            yield self._stop(loaded, "evicted", room_for)

    def _stop(self, loaded: LoadedModel[R], reason: Reason, room_for: str | None = None) -> StopWorker:
        loaded.phase = "leaving"
        return StopWorker(loaded.model.key, reason, room_for)

    def _is_idle(self, loaded: LoadedModel[R]) -> bool:
        return loaded.phase == "ready" and not loaded.running and loaded.model.key not in self.waiting

    def _is_due(self, moment: float, now: float) -> bool:
        """Tell whether a moment has come. If it has not, ask to be scheduled again when it does."""
        if moment > now:
            self.due = min(self.due, moment)
        return moment <= now
