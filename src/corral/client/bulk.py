"""Runs one task over many inputs together, for `map`, `classify` and batches.

Only a window of rows is in flight, so memory stays flat. A row that fails has its error in place of its result.
"""

import asyncio
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from corral.client.base import KeepAlive, Model, keep_alive_seconds
from corral.client.results import Reply
from corral.client.streams import Closed
from corral.client.tasks import Result, Task
from corral.core.errors import CorralError, ExtractionError, InvalidRequestError
from corral.core.events import Event
from corral.runtime.threads import Call

if TYPE_CHECKING:
    from corral.client.async_engine import AsyncEngine
    from corral.client.engine import Engine

Row = TypeVar("Row")

# Enough to fill a step, and few enough to leave slots for cached prefixes and for the engine's other callers.
_ROWS_IN_FLIGHT = 48


def rows_of(given: Iterable[Any], name: str) -> list[Any]:
    """Return the items of a list, an array or a Series. A single text is one row."""
    if isinstance(given, str):
        return [given]
    if isinstance(given, Mapping) or not isinstance(given, Iterable) or hasattr(given, "columns"):
        raise InvalidRequestError(
            f"{name} must be a list, an array or one column, not a {type(given).__name__}."
        )
    return list(given)


def together(answer: Callable[[Row, Closed], Result], rows: Iterable[Row]) -> Generator[tuple[Row, Result]]:
    """Call `answer` for many rows at once, on threads, and yield each row with its result as it finishes.

    Closing the generator cancels the `Closed` of each row in flight, and does not wait.
    """
    # A thread pool takes locks on the caller's thread, and one that Ctrl-C left held would keep Python from exiting.
    in_flight: dict[Closed, tuple[Row, Call[Result]]] = {}
    finished: SimpleQueue[Closed] = SimpleQueue()

    def work(row: Row, closed: Closed) -> Result:
        try:
            return answer(row, closed)
        finally:
            finished.put(closed)

    def take() -> tuple[Row, Result]:
        row, call = in_flight.pop(finished.get())
        return row, call.result()

    try:
        for row in rows:
            closed = Closed()
            call = Call(partial(work, row, closed))
            in_flight[closed] = row, call
            call.start()
            if len(in_flight) == _ROWS_IN_FLIGHT:
                yield take()
        while in_flight:
            yield take()
    finally:
        for closed in in_flight:
            closed.cancel()


def answer_row(
    engine: "Engine", model: Model, task: Task[Result], row: Any, closed: Closed, keep_alive: KeepAlive = None
) -> Result | CorralError:
    """Return one row's result, or its error."""
    try:
        request = replace(task.request(row), offloadable=False)
        return _result(task, list(engine.events(model, request, closed, keep_alive=keep_alive)))
    except CorralError as error:
        return error.with_traceback(None)


def _result(task: Task[Result], events: Sequence[Event]) -> Result:
    """Read a row's result. The user's validators may raise anything, and that must not lose the other rows."""
    try:
        return task.result(events)
    except CorralError:
        raise
    except Exception as error:
        message = f"Reading the reply failed with {type(error).__name__}: {error}"
        raise ExtractionError(message, Reply.collect(events).text) from error


def run(
    engine: "Engine", model: Model, task: Task[Result], rows: list[Any], keep_alive: KeepAlive, progress: bool
) -> list[Result | CorralError]:
    """Return the result of each row, in order."""
    answer = partial(answer_row, engine, model, task, keep_alive=keep_alive_seconds(keep_alive))
    answers = together(lambda index, closed: answer(rows[index], closed), range(len(rows)))
    results = {}
    with showing_progress(len(rows), visible=progress) as advance, closing(answers):
        for index, result in answers:
            results[index] = result
            advance(isinstance(result, CorralError))
    return _in_order(results)


async def run_async(
    engine: "AsyncEngine",
    model: Model,
    task: Task[Result],
    rows: list[Any],
    keep_alive: KeepAlive,
    progress: bool,
) -> list[Result | CorralError]:
    """Return the result of each row, in order, without blocking the event loop."""
    waiting, keep_alive = enumerate(rows), keep_alive_seconds(keep_alive)
    results: dict[int, Result | CorralError] = {}

    async def answer_rows() -> None:
        for index, row in waiting:
            try:
                request = replace(task.request(row), offloadable=False)
                results[index] = _result(task, await engine.run(model, request, keep_alive=keep_alive))
            except CorralError as error:
                results[index] = error.with_traceback(None)
            advance(isinstance(results[index], CorralError))

    with showing_progress(len(rows), visible=progress) as advance:
        async with asyncio.TaskGroup() as group:
            for _ in range(_ROWS_IN_FLIGHT):
                group.create_task(answer_rows())
    return _in_order(results)


def _in_order(by_index: Mapping[int, Result | CorralError]) -> list[Result | CorralError]:
    """List the results, and warn if any is an error."""
    results = [by_index[index] for index in range(len(by_index))]
    if failed := [index for index, result in enumerate(results) if isinstance(result, CorralError)]:
        warnings.warn(
            f"{len(failed)} of {len(results)} rows failed, and each has its error in place of its result. "
            f"Row {failed[0]}: {results[failed[0]]}",
            stacklevel=4,
        )
    return results


@contextmanager
def showing_progress(
    total: int, done: int = 0, *, visible: bool, logged: bool = False
) -> Iterator[Callable[[bool], None]]:
    """Yield a function to call after each row, with whether the row failed.

    A terminal or a notebook shows a bar. With `logged`, anything else gets a line now and then.
    """
    if not visible:
        yield lambda _: None
        return
    from corral.core.progress_bar import ProgressBar

    failed = 0

    def advance(has_failed: bool) -> None:
        nonlocal done, failed
        done += 1
        if has_failed:
            failed += 1
        label = f"rows, {failed} failed"
        bar.update("rows", done, total, label=label, line=f"{done}/{total} {label}" if logged else None)

    with ProgressBar("rows") as bar:
        bar.update("rows", done, total, label="rows, 0 failed", line=None)
        yield advance
