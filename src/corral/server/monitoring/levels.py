"""How full a model's queue and pool are."""

from typing import NamedTuple

from corral.runtime.status import ModelStatus


class LoadStats(NamedTuple):
    running: int = 0
    waiting: int = 0
    """For the model, or for room in its pool."""
    pool_tokens: int = 0
    active_tokens: int = 0
    cached_tokens: int = 0

    @classmethod
    def of(cls, status: ModelStatus) -> "LoadStats":
        pulse = status.pulse
        held_back = min(pulse.waiting, status.running)  # The pulse may be the older of the two.
        return cls(
            status.running - held_back,
            status.waiting + held_back,
            status.facts.kv_tokens if status.facts else 0,
            pulse.active_tokens,
            pulse.cached_tokens,
        )
