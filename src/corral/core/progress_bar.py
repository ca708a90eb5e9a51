"""Shows progress on standard error: a bar in a terminal, a count in a notebook, and an occasional line anywhere else.

Rich is slow to import, so `import corral` must not reach this module.
"""

import sys
import time
from typing import Literal, Self

from rich import progress
from rich.console import Console

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_REDRAWS = 0.5


class ProgressBar:
    """A context manager that shows one bar for each named task.

    Bars of bytes (downloads, conversions and loads) vanish on exit. A batch's bar of rows stays.
    """

    def __init__(self, unit: Literal["bytes", "rows"]) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._is_terminal = self._console.is_terminal and not self._console.is_jupyter
        self._bars = progress.Progress(
            *_columns(unit),
            console=self._console,
            transient=unit == "bytes",
            refresh_per_second=10 if unit == "bytes" else 2,
            # stdout may be carrying another thread's reply, which must not be moved to stderr.
            redirect_stdout=False,
        )
        self._task_ids: dict[str, progress.TaskID] = {}
        self._next_line_at: dict[str, float] = {}

    def __enter__(self) -> Self:
        if self._is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_terminal:
            self._bars.stop()
        elif self._console.is_jupyter:
            print(file=sys.stderr)

    def update(
        self, task: str, done: int, total: int | None, *, label: str, line: str | None, final: bool = False
    ) -> None:
        """Report that `done` of a task's `total` units are finished. A `total` of None is unknown.

        A terminal shows `label` beside the bar. Anywhere else `line` is printed, if there is one: at most every
        ten seconds for each task, and always when it is `final`.
        """
        if self._is_terminal:
            if task not in self._task_ids:
                self._task_ids[task] = self._bars.add_task(label, total=total, completed=done)
            self._bars.update(self._task_ids[task], completed=done, description=label)
            return
        now = time.monotonic()
        if self._console.is_jupyter:  # Rich would need ipywidgets to draw there.
            if final or done == total or now >= self._next_line_at.get(task, now):
                self._next_line_at[task] = now + _SECONDS_BETWEEN_REDRAWS
                print(f"\r{done}/{total or '?'} {label}", end="", file=sys.stderr, flush=True)
        elif line and (final or now >= self._next_line_at.get(task, now)):
            self._next_line_at[task] = now + _SECONDS_BETWEEN_LINES
            self._console.print(line)


def _columns(unit: Literal["bytes", "rows"]) -> list[progress.ProgressColumn]:
    label, remaining = progress.TextColumn("{task.description}", markup=False), progress.TimeRemainingColumn()
    if unit == "rows":
        return [progress.BarColumn(), progress.MofNCompleteColumn(), label, remaining]
    bar = progress.BarColumn(bar_width=None)
    return [label, bar, progress.DownloadColumn(), progress.TransferSpeedColumn(), remaining]
