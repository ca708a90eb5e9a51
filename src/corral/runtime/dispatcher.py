"""Queues each request for the worker that has its model's present settings, and retires the workers that have others.

A load with new settings is a *trial*: they become the model's only when it has loaded with them.

Invariants:
- A worker stays only while it is some model's current one, or on trial. Any other leaves after its requests.
- A request that was resolved before its model's settings changed never brings the old ones back.
- A model has at most one trial. Its later requests and loads are held back until that ends, which is after any
  saving. So a model's settings change in one order, under one lock.
- A model that was evicted for a load is loaded again if that load comes to nothing, unless it was unloaded meanwhile.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

from corral.catalog.names import untagged
from corral.core.errors import CorralError
from corral.core.events import Failed
from corral.runtime.model_scheduler import ModelScheduler
from corral.runtime.resolver import Identity, ModelResolver, ResolvedModel
from corral.runtime.transport import RequestHandle
from corral.runtime.worker_handle import WorkerHandle


@dataclass
class Trial:
    """A load with new settings, and the requests that wait for its outcome."""

    load: RequestHandle
    held: list[RequestHandle] = field(default_factory=list)
    is_dismissed: bool = False
    """Whether the model was told to unload meanwhile, so that the settings are not kept even if they work."""


class _Comeback(RequestHandle):
    """The load that brings an evicted model back. It has no caller."""


class Dispatcher:
    """The step between a request's arrival and the scheduler's queues. The supervisor's lock guards it."""

    def __init__(
        self,
        resolver: ModelResolver,
        scheduler: ModelScheduler[RequestHandle],
        workers: Mapping[str, WorkerHandle],
    ) -> None:
        self._resolver, self._scheduler, self._workers = resolver, scheduler, workers
        self._current: dict[Identity, ResolvedModel] = {}
        """The files and settings of each model that has been asked for since it was last unloaded."""
        self.trials: dict[Identity, Trial] = {}
        self._comebacks: dict[RequestHandle, list[_Comeback]] = {}
        """For each load, the loads that would bring back the models that were evicted for it."""

    @property
    def held(self) -> list[RequestHandle]:
        return [handle for trial in self.trials.values() for handle in trial.held]

    @property
    def waiting(self) -> list[RequestHandle]:
        """Every request that no worker has yet, whether it is held back or queued."""
        return [*chain(self.held, *self._scheduler.waiting.values())]

    def models_of(self, key: str) -> list[ResolvedModel]:
        """Return the models whose current worker has this key."""
        return [model for model in self._current.values() if model.model.key == key]

    def arrive(self, handle: RequestHandle, now: float) -> None:
        """Queue a request or a load, or hold it back while its model is on trial."""
        identity = handle.resolved.identity
        if trial := self.trials.get(identity):
            trial.held.append(handle)
            return
        current, is_outdated = self._current.get(identity), self._resolver.is_outdated(handle.resolved)
        if new := handle.resolved.trial:
            try:
                if is_outdated:
                    handle.redirect(self._resolver.renew_trial(handle.resolved, new))
            except (CorralError, OSError) as error:
                handle.over = True
                self.leave(handle, now)
                handle.deliver([Failed.of(error)])
                return
            self.trials[identity] = Trial(handle)
            if current and len(self.models_of(current.model.key)) == 1:
                handle.replaces = current.model.key
        elif not is_outdated:
            self._make_current(handle.resolved, now)
        elif current:
            handle.redirect(replace(current, asked_as=handle.resolved.asked_as))
        # Otherwise the model was unloaded after this request was made, and its worker will serve only such requests.
        if worker := self._workers.get(key := handle.model.key):
            if worker.child.process.poll() is not None:
                self._scheduler.dying(key)
            elif worker.read_other_files and handle.resolved.files_are_unchanged():
                self._scheduler.retire(key, -math.inf)  # The files that this request means are back.
        self._scheduler.add(handle, now)

    def served(self, handle: RequestHandle, now: float) -> None:
        """Record that a request's model has loaded. A trial's settings are the model's from now on."""
        if not handle.is_trial:
            self._resolver.serve(handle.resolved)
        elif not self.trials[handle.resolved.identity].is_dismissed:
            self._make_current(self._resolver.serve(handle.resolved), now)

    def leave(self, handle: RequestHandle, now: float) -> None:
        """Forget a request or a load that is over. Undo a load that came to nothing, and queue what it held back."""
        self._scheduler.remove(handle, now)
        comebacks, held = self._comebacks.pop(handle, []), []
        if trial := self.trials.get(identity := handle.resolved.identity):
            if trial.load is handle:
                held = self.trials.pop(identity).held
            else:
                trial.held = [other for other in trial.held if other is not handle]
        # A load without new settings goes on when its caller leaves.
        if handle.facts or (handle.model.key in self._workers and not handle.is_trial):
            comebacks = []
        elif held and held[0].is_trial and held[0].model.key == handle.model.key:
            self._comebacks[held[0]], comebacks = comebacks, []  # It takes over the room that was made.
        for waiting in (*comebacks, *held):
            self.arrive(waiting, now)
        if handle.is_trial:  # This comes last, since a load that was held back may want the same worker.
            self.retire_if_unwanted(handle.model.key, now)

    def evicted(self, key: str, room_for: str) -> None:
        """Record that a worker makes way for another. Only the loads that wait for that one would bring it back."""
        keep_alive = self._scheduler.models[key].keep_alive
        for load in self._scheduler.waiting.get(room_for, ()):
            if not load.packed:
                self._comebacks.setdefault(load, []).extend(
                    _Comeback(model, None, lambda _: None, keep_alive=keep_alive)
                    for model in self.models_of(key)
                )

    def named(self, name: str) -> set[Identity]:
        """Return the models of this name that are current or on trial."""
        return {one for one in (*self._current, *self.trials) if untagged(one[0]) == untagged(name)}

    def unload(self, models: Collection[Identity], now: float) -> list[WorkerHandle]:
        """Forget the settings that these models were loaded with, retire their workers, and return those."""
        keys = set()
        for identity in models:
            self._resolver.forget_overrides(identity)
            if current := self._current.pop(identity, None):
                keys.add(current.model.key)
            if trial := self.trials.get(identity):
                trial.is_dismissed = True
                keys.add(trial.load.model.key)
        self._call_off_comebacks(models, now)
        leaving = [
            worker
            for key, worker in self._workers.items()
            if key in keys or (worker.resolved.identity in models and not self._is_wanted(key))
        ]
        for worker in leaving:
            self._scheduler.retire(worker.key, now)
        return leaving

    def retire_if_unwanted(self, key: str, now: float) -> None:
        if not self._is_wanted(key):
            self._scheduler.retire(key, now)

    def close(self) -> list[RequestHandle]:
        """Undo no load from now on, and return the requests that wait, in an order in which to fail them."""
        self._comebacks.clear()
        return self.waiting

    def _is_wanted(self, key: str) -> bool:
        on_trial = (trial.load.model.key for trial in self.trials.values() if not trial.is_dismissed)
        return bool(self.models_of(key)) or key in on_trial

    def _make_current(self, resolved: ResolvedModel, now: float) -> None:
        old, self._current[resolved.identity] = self._current.get(resolved.identity), resolved
        if old and old.model.key != resolved.model.key:
            self.retire_if_unwanted(old.model.key, now)

    def _call_off_comebacks(self, models: Collection[Identity], now: float) -> None:
        for comebacks in self._comebacks.values():
            comebacks[:] = [one for one in comebacks if one.resolved.identity not in models]
        for handle in self.waiting:
            if isinstance(handle, _Comeback) and handle.resolved.identity in models:
                self.leave(handle, now)
