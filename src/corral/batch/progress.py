"""A batch's progress on standard error: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(total: int, done: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function to call after each row, with the number that have failed."""
    console = Console(stderr=True, quiet=not shown)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("rows, {task.fields[failed]} failed"),
        TimeRemainingColumn(),
    )
    bar = Progress(
        *columns, console=console, refresh_per_second=2, disable=not (shown and console.is_terminal)
    )
    task = bar.add_task("", total=total, completed=done, failed=0)
    next_line = time.monotonic()

    def advance(failed: int) -> None:
        nonlocal next_line
        bar.update(task, advance=1, failed=failed)
        if not console.is_terminal and time.monotonic() >= next_line:
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            console.print(f"{bar.tasks[0].completed:.0f}/{total} rows, {failed} failed")

    with nullcontext() if bar.disable else bar:
        yield advance
