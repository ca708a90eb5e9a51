"""Progress of a download or a conversion, and how a terminal shows it."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Action = Literal["downloading", "converting"]


@dataclass(frozen=True)
class Step:
    """An action is over when `done_bytes` reaches `total_bytes`. A resumed download starts above zero."""

    model: str
    action: Action
    done_bytes: int
    total_bytes: int


Progress = Callable[[Step], None]
"""Called often, on the thread that does the work. Raising from it stops the work and loses nothing."""
