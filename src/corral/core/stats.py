"""What a worker says of itself when it is asked."""

from msgspec import Struct


class EngineStats(Struct, frozen=True, tag=True):
    prompt_tokens: int = 0
    reply_tokens: int = 0
    """Computed since the model was loaded, also for requests that are running or were cancelled."""
    waiting: int = 0
    """Requests that have no room in the pool yet, or no longer."""
    active_tokens: int = 0
    """The pool's cells that running requests hold."""
    cached_tokens: int = 0
    """Those that only idle prefixes hold."""
