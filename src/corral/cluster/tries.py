"""A request gets a second try and no third, since it may be what brings its replicas down."""

from contextvars import ContextVar


class RetryBudget:
    def __init__(self) -> None:
        self._is_spent = False

    def take_second(self) -> bool:
        was_spent, self._is_spent = self._is_spent, True
        return not was_spent


shared: ContextVar[RetryBudget] = ContextVar("tries")
"""Set by a door that may itself send a request again."""
