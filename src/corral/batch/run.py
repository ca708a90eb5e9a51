"""Runs a batch: sends the input's rows to the engine, many at a time, and writes each result as it finishes."""

import json
import os
import sqlite3
import threading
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
from corral.batch.files import InputRows, Row, open_output, output_line
from corral.client.base import ModelName, name_of
from corral.client.engine import Engine
from corral.config.base import explain
from corral.core.errors import CorralError, DownloadError, InvalidRequestError, ModelNotFoundError
from corral.core.files import lines_of
from corral.core.progress_bar import ProgressBar
from corral.core.requests import Generate

# Enough to fill a step, and few enough to leave slots for cached prefixes and for the engine's other callers.
_ROWS_IN_FLIGHT = 48

_ROUTES: dict[str, tuple[type[ApiRequest], Callable[[str, Any], PreparedRequest]]] = {
    "/v1/chat/completions": (ChatCompletionRequest, convert.translate),
    # Rows run in any order, so none can continue another, and nothing is stored.
    "/v1/responses": (
        ResponsesRequest,
        partial(responses.translate, stored=ResponseStore(most_bytes=0).for_tenant()),
    ),
    "/v1/completions": (CompletionRequest, convert.translate),
    "/v1/embeddings": (EmbeddingRequest, convert.translate),
    "/v1/rerank": (RerankRequest, convert.translate),
}


@dataclass(frozen=True)
class BatchResult:
    """The row counts of a finished `run_batch`. The replies themselves are in the output file.

    `answered + failed` is the number of rows in the input. `resumed` says how many of the answered rows an
    earlier run had already written.
    """

    answered: int
    """Rows whose response has status 200, including the `resumed` ones."""
    failed: int
    """Rows that were invalid or got an error. The next run tries them again."""
    resumed: int
    """Rows that an earlier run answered."""


def run_batch(
    engine: Engine,
    input_file: str | os.PathLike[str],
    output_file: str | os.PathLike[str],
    *,
    model: ModelName | None = None,
    progress: bool = True,
) -> BatchResult:
    """Answer a JSONL file of requests in OpenAI's batch format, and write one line of output for each.

        with corral.Engine() as engine:
            result = corral.run_batch(engine, "in.jsonl", "out.jsonl", model="model.gguf")

    Each input line has a unique `custom_id`, a `url` and the `body` of a request to that URL:

        {"custom_id": "q1", "url": "/v1/completions", "body": {"prompt": "Once upon a time", "max_tokens": 20}}

    The URLs are /v1/chat/completions, /v1/responses, /v1/completions, /v1/embeddings and /v1/rerank. `model`
    replaces the model that each body names. `progress` shows a bar on standard error.

    Rows run concurrently, grouped by shared prefix, so match the output to the input by `custom_id` and not by
    position. A reply is under `response.body`. A row that fails does not stop the others: it gets an error status
    in `response`, or an `error` if its line is invalid.

    Call again with the same files to resume after an interruption and to retry the rows that failed.
    `InvalidRequestError` is raised if a file cannot be used, or if the output belongs to another batch.
    """
    source, target = Path(input_file), Path(output_file)
    try:
        if target.exists() and source.samefile(target):
            raise InvalidRequestError(f"{target} is the input too. Name another output file.")
        with source.open("rb") as file:
            rows = InputRows(lines_of(file), None if model is None else name_of(model))
        with closing(rows), open_output(target, rows.mark_done) as out:
            resumed, failed = rows.done, 0
            if model is not None and resumed < rows.count:
                engine.load(model)  # A wrong name is one error, not one for each row.
            with (
                _showing_progress(rows.count, resumed) if progress else nullcontext() as advance,
                closing(_RowRunner(engine)) as runner,
            ):
                for row, outcome in runner.answer_all(rows.pending()):
                    out.write(output_line(row, outcome))
                    out.flush()
                    if outcome.get("response", {}).get("status_code") != 200:
                        failed += 1
                    if advance:
                        advance(failed)
    except (OSError, sqlite3.OperationalError) as error:
        raise InvalidRequestError(f"The batch stopped: {error}. Put that right, and run it again.") from None
    return BatchResult(rows.count - failed, failed, resumed)


@contextmanager
def _showing_progress(total: int, done: int) -> Iterator[Callable[[int], None]]:
    """Yield a function to call after each row, with the number of rows that have failed so far."""

    def advance(failed: int) -> None:
        nonlocal done
        done += 1
        label = f"rows, {failed} failed"
        bar.update("batch", done, total, label=label, line=f"{done}/{total} {label}")

    with ProgressBar("rows") as bar:
        bar.update("batch", done, total, label="rows, 0 failed", line=None)
        yield advance


class _RowRunner:
    """Answers rows concurrently, with one thread for each row in flight."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._threads = ThreadPoolExecutor(_ROWS_IN_FLIGHT)
        self._stopping = threading.Event()
        self._unavailable_models: dict[str, CorralError] = {}

    def answer_all(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Json]]:
        """Yield each row with its `response` or `error`, in the order in which they finish."""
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
        if row.error:
            return row, {"error": {"code": "invalid_line", "message": row.error}}
        try:
            status, body = 200, self._response_body(row)
        except CorralError as cause:
            error = HttpError.of(cause)
            status, body = error.status, error_body(error)
        return row, {"response": {"status_code": status, "request_id": row.id, "body": body}}

    def _response_body(self, row: Row) -> Json:
        if row.url not in _ROUTES:
            raise InvalidRequestError(f"url must be one of {', '.join(_ROUTES)}.")
        body_type, translate = _ROUTES[row.url]
        try:
            body = body_type.model_validate(json.loads(row.body))
        except ValidationError as error:
            raise InvalidRequestError(explain(error.errors())) from None
        if not body.model:
            raise InvalidRequestError("The body names no model. Name one there, or give --model.")
        if unavailable := self._unavailable_models.get(body.model):
            raise type(unavailable)(*unavailable.args)
        prepared = translate(body.model, body)
        request = prepared.request
        if isinstance(request, Generate):
            request = msgspec.structs.replace(request, offloadable=False)
        events = []
        try:
            for event in self._engine.events(body.model, request, keep_alive=body.keep_alive):
                if self._stopping.is_set():
                    return {}
                events.append(event)
        except (ModelNotFoundError, DownloadError) as error:
            self._unavailable_models[body.model] = error  # Otherwise every row would ask the hub again.
            raise
        return dict(prepared.whole(events))

    def close(self) -> None:
        """Stop without waiting. Each row in flight is cancelled at its next event."""
        self._stopping.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
