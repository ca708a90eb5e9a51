"""Answers a file's rows, many at a time."""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec
from pydantic import ValidationError
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from corral.apis.common.encoding import Json
from corral.apis.common.errors import HttpError
from corral.apis.common.protocol import ApiRequest
from corral.apis.common.stream import PreparedRequest
from corral.apis.openai import convert
from corral.apis.openai.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    EmbeddingRequest,
    RerankRequest,
)
from corral.apis.openai.stream import error_body
from corral.apis.responses import convert as responses
from corral.apis.responses.protocol import ResponsesRequest
from corral.apis.responses.store import ResponseStore
from corral.batch import files
from corral.batch.files import Row, Rows
from corral.client.base import ModelName, name_of
from corral.client.engine import Engine
from corral.config.base import explain
from corral.core.errors import CorralError, DownloadError, InvalidRequestError, ModelNotFoundError
from corral.core.files import lines_of
from corral.core.requests import Generate

# MERGED: A batch's progress on standard error: a bar on a terminal, and a line now and then in a log.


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


# Enough to fill a step, and few enough to leave lanes for idle prefixes and for the engine's other callers.
_ROWS_IN_FLIGHT = 48

_ROUTES: dict[str, tuple[type[ApiRequest], Callable[[str, Any], PreparedRequest]]] = {
    "/v1/chat/completions": (ChatCompletionRequest, convert.translate),
    # Rows run in any order, so none can continue another, and nothing is stored.
    "/v1/responses": (
        ResponsesRequest,
        partial(responses.translate, shelf=ResponseStore(most_bytes=0).shelf()),
    ),
    "/v1/completions": (CompletionRequest, convert.translate),
    "/v1/embeddings": (EmbeddingRequest, convert.translate),
    "/v1/rerank": (RerankRequest, convert.translate),
}


@dataclass(frozen=True)
class BatchResult:
    answered: int
    """Including the `resumed` rows."""
    failed: int
    resumed: int
    """Answered by an earlier run."""


def run_batch(
    engine: Engine,
    input_file: str | os.PathLike[str],
    output_file: str | os.PathLike[str],
    *,
    model: ModelName | None = None,
    progress: bool = True,
) -> BatchResult:
    """Answer a file in OpenAI's batch format. Run it again to resume, and to retry the rows that failed.

    `model` replaces the one in each row. `progress` shows a bar on standard error.
    """
    source, target = Path(input_file), Path(output_file)
    try:
        if target.exists() and source.samefile(target):
            raise InvalidRequestError(f"{target} is the input too. Name another output file.")
        with source.open("rb") as file:
            rows = Rows(lines_of(file), None if model is None else name_of(model))
        with closing(rows), files.appending(target, rows.mark_done) as out:
            resumed, failed = rows.done, 0
            if model is not None and resumed < rows.count:
                engine.load(model)  # A wrong name is one error, not one for each row.
            with (
                progress_bar(rows.count, resumed, progress) as advance,
                closing(_Answerer(engine)) as answerer,
            ):
                for row, outcome in answerer.answer_all(rows.pending()):
                    out.write(files.line_of(row.id, row.custom_id, outcome))
                    out.flush()
                    failed += outcome.get("response", {}).get("status_code") != 200
                    advance(failed)
    except (OSError, sqlite3.OperationalError) as error:
        raise InvalidRequestError(f"The batch stopped: {error}. Put that right, and run it again.") from None
    return BatchResult(rows.count - failed, failed, resumed)


class _Answerer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._threads = ThreadPoolExecutor(_ROWS_IN_FLIGHT)
        self._stopping = threading.Event()
        self._missing: dict[str, CorralError] = {}

    def answer_all(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Json]]:
        finished: SimpleQueue[Future[tuple[Row, Json]]] = SimpleQueue()
        in_flight = 0
        for row in rows:
            self._threads.submit(self._answer, row).add_done_callback(finished.put)
            in_flight += 1
            if in_flight == _ROWS_IN_FLIGHT:
                in_flight -= 1
                yield finished.get().result()
        for _ in range(in_flight):
            yield finished.get().result()

    def _answer(self, row: Row) -> tuple[Row, Json]:
        if row.fault:
            return row, {"error": {"code": "invalid_line", "message": row.fault}}
        try:
            status, body = 200, self._call(row)
        except CorralError as cause:
            error = HttpError.of(cause)
            status, body = error.status, error_body(error)
        return row, {"response": {"status_code": status, "request_id": row.id, "body": body}}

    def _call(self, row: Row) -> Json:
        if row.url not in _ROUTES:
            raise InvalidRequestError(f"url must be one of {', '.join(_ROUTES)}.")
        kind, translate = _ROUTES[row.url]
        try:
            body = kind.model_validate(json.loads(row.body))
        except ValidationError as error:
            raise InvalidRequestError(explain(error.errors())) from None
        if not body.model:
            raise InvalidRequestError("The body names no model. Name one there, or give --model.")
        if missing := self._missing.get(body.model):
            raise type(missing)(*missing.args)
        call = translate(body.model, body)
        request = call.request
        if isinstance(request, Generate):
            request = msgspec.structs.replace(request, offloadable=False)
        events = []
        try:
            for event in self._engine.events(body.model, request, keep_alive=body.keep_alive):
                if self._stopping.is_set():
                    return {}
                events.append(event)
        except (ModelNotFoundError, DownloadError) as error:
            self._missing[body.model] = error  # Or every row would ask the hub again.
            raise
        return dict(call.whole(events))

    def close(self) -> None:
        """Rows in flight are cancelled at their next event."""
        self._stopping.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
