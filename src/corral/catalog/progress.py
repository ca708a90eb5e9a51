"""Progress reports from downloading, converting and loading a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Step:
    """One report of how far a model's download, conversion or load has come.

    An action is over when `done_bytes` reaches `total_bytes`. A resumed download starts above zero.

    "waiting" means that another thread or process is fetching the same model; it has no byte counts. A load is
    "queued" while it waits for room, and then "loading".
    """

    model: str
    """The name of the model."""
    action: Literal["waiting", "downloading", "converting", "queued", "loading"]
    """What is being done to the model."""
    done_bytes: int = 0
    """The bytes of this action that are done."""
    total_bytes: int = 0
    """The bytes of the whole action. It is 0 while the model is waiting or queued."""


Progress = Callable[[Step], None]
"""A callback for progress reports.

It is called often, on the thread that does the work. Raising from it stops the work, which can be resumed.
"""


@contextmanager
def progress_on_stderr() -> Iterator[Progress]:
    """Yield a callback that shows each action as a bar in a terminal, and as an occasional line anywhere else."""
    # Rich is slow to import, and `import corral` imports this module for `Step`.
    from rich.filesize import decimal

    from corral.core.progress_bar import ProgressBar

    def show(step: Step) -> None:
        done, total = step.done_bytes, step.total_bytes
        verb = "Waiting for another pull of" if step.action == "waiting" else step.action.capitalize()
        # Without the model's owner, the bar stays within 80 columns.
        label = f"{verb} {step.model.rpartition('/')[2]}"
        amount = f": {decimal(done)} of {decimal(total)}" if total else ""
        line = f"{verb} {step.model}{amount}"
        bar.update(step.action, done, total or None, label=label, line=line, final=done == total)

    with ProgressBar("bytes") as bar:
        yield show
