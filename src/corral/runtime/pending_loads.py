"""Remembers what it takes to undo each load that is under way, so that one which fails changes nothing.

A load with new settings is a *trial*: they become the model's only when it has loaded with them.

Invariants:
- A model has at most one trial. Its later requests and loads are held back until that ends, and then get the settings
  that are in force.
- A model that was evicted for a load is loaded again if that load comes to nothing, unless it was unloaded meanwhile.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from corral.runtime.resolver import Identity, ResolvedModel
from corral.runtime.transport import RequestHandle


@dataclass
class Trial:
    """A load with new settings, and the requests that wait for its outcome."""

    load: RequestHandle
    held: list[RequestHandle] = field(default_factory=list)
    is_dismissed: bool = False
    """Whether the model was told to unload meanwhile, so that the settings are not kept even if they work."""


class PendingLoads:
    """The trials, and the models that were evicted for loads. The supervisor's lock guards them."""

    def __init__(self) -> None:
        self.trials: dict[Identity, Trial] = {}
        self._comebacks: dict[RequestHandle, list[RequestHandle]] = {}
        """For each load, the loads that would bring back the models that were evicted for it."""

    @property
    def held(self) -> list[RequestHandle]:
        return [handle for trial in self.trials.values() for handle in trial.held]

    def is_on_trial(self, key: str) -> bool:
        return any(trial.load.model.key == key and not trial.is_dismissed for trial in self.trials.values())

    def arrive(self, handle: RequestHandle) -> bool:
        """Take note of a request or a load. Return whether it may go on, and is not held back."""
        identity = handle.resolved.identity
        if trial := self.trials.get(identity):
            trial.held.append(handle)
        elif handle.is_trial:
            self.trials[identity] = Trial(handle)
        return not trial

    def evicted(self, resolved: ResolvedModel, keep_alive: float, waiting: Collection[RequestHandle]) -> None:
        """Record that a model was evicted for these waiting requests. Only the loads among them bring it back."""
        for load in (handle for handle in waiting if not handle.packed):
            model = replace(resolved, is_proposal=False)
            comeback = RequestHandle(model, None, lambda _: None, keep_alive=keep_alive)
            self._comebacks.setdefault(load, []).append(comeback)

    def dismiss(self, identity: Identity) -> str | None:
        """Record that a model is to be unloaded, and return the key of its trial if it has one."""
        for comebacks in self._comebacks.values():
            comebacks[:] = [one for one in comebacks if one.resolved.identity != identity]
        if trial := self.trials.get(identity):
            trial.is_dismissed = True
        return trial.load.model.key if trial else None

    def leave(self, handle: RequestHandle) -> tuple[list[RequestHandle], list[RequestHandle]]:
        """Forget a request or a load that is over. Return the loads that would undo it, and what it held back."""
        comebacks, identity = self._comebacks.pop(handle, []), handle.resolved.identity
        if trial := self.trials.get(identity):
            if trial.load is handle:
                return comebacks, self.trials.pop(identity).held
            trial.held = [other for other in trial.held if other is not handle]
        return comebacks, []
