"""How a download or a conversion reports on itself."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import rich.progress
from rich.console import Console
from rich.filesize import decimal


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


# MERGED: Shows progress on stderr: a bar in a terminal, and an occasional line anywhere else.


_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_on_stderr() -> Iterator[Progress]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        yield _lines(console)
        return
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=None),
        rich.progress.DownloadColumn(),
        rich.progress.TransferSpeedColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    # stdout may be carrying another thread's reply, which must not be moved to stderr.
    with rich.progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bars:
        yield _bars(bars)


def _bars(bars: rich.progress.Progress) -> Progress:
    tasks: dict[str, rich.progress.TaskID] = {}

    def show(step: Step) -> None:
        if step.action not in tasks:
            total = step.total_bytes or None
            title = _title(step, step.model.rpartition("/")[2])  # So that it fits in 80 columns.
            tasks[step.action] = bars.add_task(title, total=total, completed=step.done_bytes)
        bars.update(tasks[step.action], completed=step.done_bytes)

    return show


def _lines(console: Console) -> Progress:
    due: dict[str, float] = {}

    def show(step: Step) -> None:
        now = time.monotonic()
        if now >= due.get(step.action, now) or step.done_bytes == step.total_bytes:
            due[step.action] = now + _SECONDS_BETWEEN_LINES
            amount = (
                f": {decimal(step.done_bytes)} of {decimal(step.total_bytes)}" if step.total_bytes else ""
            )
            console.print(_title(step, step.model) + amount)

    return show


def _title(step: Step, name: str) -> str:
    verb = "Waiting for another pull of" if step.action == "waiting" else step.action.capitalize()
    return f"{verb} {name}"
