"""Runs a batch: sends the input's rows to the engine, many at a time, and writes each result as it finishes."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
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
from corral.batch.files import InputRows, Row, locked, open_lock, open_output, output_line
from corral.client import bulk
from corral.client.base import ModelName, name_of
from corral.client.engine import Engine
from corral.client.streams import Closed
from corral.config.base import explain
from corral.core.errors import CorralError, DownloadError, InvalidRequestError, ModelNotFoundError
from corral.core.files import lines_of
from corral.core.requests import Generate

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
    """The row counts of a finished `run_table` or `run_batch`. The replies themselves are in the output file.

    `answered + failed` is the number of rows in the input. `resumed` says how many of the answered rows an
    earlier run had already written.
    """

    answered: int
    """Rows that were answered, including the `resumed` ones."""
    failed: int
    """Rows that were invalid or got an error. The next run tries them again."""
    resumed: int
    """Rows that an earlier run answered."""
    cut: int = 0
    """A table's answered rows whose reply `max_tokens` cut short."""
    columns: tuple[str, ...] = ()
    """The names of the columns that were added to a table."""


def run_batch(
    engine: Engine,
    input_file: str | os.PathLike[str],
    output_file: str | os.PathLike[str],
    *,
    model: ModelName | None = None,
    limit: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> BatchResult:
    """Answer a JSONL file of requests in OpenAI's batch format, and write one line of output for each.

        with corral.Engine() as engine:
            result = corral.run_batch(engine, "in.jsonl", "out.jsonl", model="model.gguf")

    Each input line has a unique `custom_id`, a `url` and the `body` of a request to that URL:

        {"custom_id": "q1", "url": "/v1/completions", "body": {"prompt": "Once upon a time", "max_tokens": 20}}

    The URLs are /v1/chat/completions, /v1/responses, /v1/completions, /v1/embeddings and /v1/rerank. `model`
    replaces the model that each body names. `limit` takes only the first rows, and `overwrite` starts again.
    `progress` shows a bar on standard error.

    Rows run concurrently, grouped by shared prefix, so match the output to the input by `custom_id` and not by
    position. A reply is under `response.body`. A row that fails does not stop the others: it gets an error status
    in `response`, or an `error` if its line is invalid.

    Call again with the same files to resume after an interruption and to retry the rows that failed.
    `InvalidRequestError` is raised if a file cannot be used, or if the output belongs to another batch.
    """
    source, target = Path(input_file), Path(output_file).resolve()
    check_limit(limit)
    with explaining_file_errors(), open_lock(target, source) as lock, locked(target, lock):
        with source.open("rb") as file:
            rows = InputRows(lines_of(file), None if model is None else name_of(model))
        if overwrite:
            if model is not None:
                engine.load(model)  # A wrong name must not cost the earlier results.
            target.unlink(missing_ok=True)
        with closing(rows), open_output(target, rows.mark_done) as out:
            if limit:
                rows.keep_first(limit)
            resumed, failed = rows.done, 0
            if model is not None and resumed < rows.count:
                engine.load(model)  # A wrong name is one error, not one for each row.
            outcomes = bulk.together(_RowRunner(engine).answer, rows.pending())
            with (
                bulk.showing_progress(rows.count, resumed, visible=progress, logged=True) as advance,
                closing(outcomes),
            ):
                for row, outcome in outcomes:
                    out.write(output_line(row, outcome))
                    out.flush()
                    if has_failed := outcome.get("response", {}).get("status_code") != 200:
                        failed += 1
                    advance(has_failed)
    return BatchResult(rows.count - failed, failed, resumed)


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise InvalidRequestError("limit must be at least 1.")


@contextmanager
def explaining_file_errors() -> Iterator[None]:
    """Turn a full disk, a missing file and their like into an error that says how to go on."""
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        raise InvalidRequestError(f"The batch stopped: {error}. Put that right, and run it again.") from None


class _RowRunner:
    """Answers rows of OpenAI's batch format, from many threads at once."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._unavailable_models: dict[str, CorralError] = {}

    def answer(self, row: Row, closed: Closed) -> Json:
        """Return a row's `response` or `error`."""
        if row.error:
            return {"error": {"code": "invalid_line", "message": row.error}}
        try:
            status, body = 200, self._response_body(row, closed)
        except CorralError as cause:
            error = HttpError.of(cause)
            status, body = error.status, error_body(error)
        return {"response": {"status_code": status, "request_id": row.id, "body": body}}

    def _response_body(self, row: Row, closed: Closed) -> Json:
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
        try:
            events = list(self._engine.events(body.model, request, closed, keep_alive=body.keep_alive))
        except (ModelNotFoundError, DownloadError) as error:
            self._unavailable_models[body.model] = error  # Otherwise every row would ask the hub again.
            raise
        return dict(prepared.whole(events))
