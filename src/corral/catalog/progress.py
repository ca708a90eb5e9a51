"""How a download or a conversion reports on itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Step:
    """An action is over when `done_bytes` reaches `total_bytes`. A resumed download starts above zero.

    "waiting" means that another thread or process is fetching the same model; it has no bytes. A load is
    "queued" while it waits for room, and then "loading".
    """

    model: str
    action: Literal["waiting", "downloading", "converting", "queued", "loading"]
    done_bytes: int = 0
    total_bytes: int = 0


Progress = Callable[[Step], None]
"""Called often, on the thread that does the work. Raising from it stops the work, which can be resumed."""
