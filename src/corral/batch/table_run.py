"""Runs a table: fills a prompt from each row, and writes the table again with the model's answers beside it."""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Unpack

from corral.batch.files import locked, open_lock
from corral.batch.journal import Answer, Journal
from corral.batch.run import BatchResult, check_limit, explaining_file_errors
from corral.client import bulk, tasks
from corral.client.base import ModelName, name_of
from corral.client.engine import Engine
from corral.client.results import Classification, Reply
from corral.client.streams import Closed
from corral.client.tasks import Task
from corral.config.base import plain
from corral.config.keywords import ChatKeywords
from corral.core.errors import CorralError, InvalidRequestError
from corral.core.files import atomic_write

_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_COLUMNS_NAMED = 20


def run_table(
    engine: Engine,
    input_file: str | os.PathLike[str],
    output_file: str | os.PathLike[str],
    *,
    model: ModelName,
    prompt: str,
    system: str | None = None,
    labels: Iterable[str] | None = None,
    limit: int | None = None,
    overwrite: bool = False,
    encoding: str | None = None,
    skip_rows: int = 0,
    progress: bool = True,
    **options: Unpack[ChatKeywords],
) -> BatchResult:
    """Ask a model about each row of a table, and write the table with its answers as further columns.

        corral.run_table(engine, "in.csv", "out.parquet", model=model, prompt="Review: {text}", labels=["good", "bad"])

    Each file is CSV, TSV, JSON Lines or Parquet, by its ending. `prompt` names columns in braces, and `system` is the
    system message. The output gets the column `reply`; or with `labels`, `label` and `probability`; or with the option
    `json_schema`, a column for each field. Its last column is `error`, which is empty unless the row failed.

    `limit` takes only the first rows. `encoding` is that of a text file that is not UTF-8 or UTF-16, and `skip_rows`
    the number of lines above a CSV's header. `options` are those of `Engine.chat`.

    Call again with the same arguments to resume and to retry the rows that failed, or with `overwrite` to start again.
    `InvalidRequestError` is raised before any work if a file or an argument cannot be used.
    """
    from corral.batch import tables

    source, target = Path(input_file), Path(output_file).resolve()
    kind, question = tables.format_of(Path(output_file)), _Question(system, labels, plain(options))
    check_limit(limit)
    described = {"model": name_of(model), "prompt": prompt, **question.described}
    with (
        explaining_file_errors(),
        TemporaryDirectory(prefix="corral-") as scratch,
        open_lock(target, source) as lock,
        locked(target, lock),
        closing(tables.Table(source, Path(scratch), encoding=encoding, skip_rows=skip_rows)) as table,
    ):
        fill = _prompt_filler(prompt, table.columns, source)
        if overwrite:  # Neither a damaged row nor a wrong name may cost the earlier results.
            deque(islice(table.rows(), limit), maxlen=0)
            engine.load(model)
        with closing(Journal(target, described, overwrite=overwrite)) as journal:
            journal.add_rows(map(fill, islice(table.rows(), limit)))
            total, resumed = journal.count_rows()
            if resumed < total:
                engine.load(model)
            answers = bulk.together(
                lambda row, closed: question.ask(engine, model, row[1], closed), journal.pending()
            )
            with (
                bulk.showing_progress(total, resumed, visible=progress, logged=True) as advance,
                closing(answers),
            ):
                for (number, _), answer in answers:
                    journal.record(number, answer)
                    advance(answer.error is not None)

            added: list[str] = []
            for name in (*question.columns, "error"):
                added.append(tables.unused_name(name, [*table.columns, *added]))
            rows = ([*map(answer.cells.get, question.columns), answer.error] for answer in journal.answers())
            if kind in ("csv", "tsv") and labels is None:  # Labels are the user's own text.
                rows = ([*map(tables.as_spreadsheet_text, row)] for row in rows)
            with atomic_write(target, durable=True, under_lock=True) as file:
                table.write(Path(file.name), kind, added, rows)
                journal.record_output(Path(file.name))
            journal.confirm_output()
            failed, cut = journal.count_flaws()
    return BatchResult(total - failed, failed, resumed, cut, tuple(added))


class _Question:
    """What each row is asked for, and the columns that its answer fills."""

    def __init__(self, system: str | None, labels: Iterable[str] | None, options: Mapping[str, Any]) -> None:
        options = {name: value for name, value in options.items() if value is not None}
        self.described = {"system message": system, **options}
        """All that shapes an answer, by the name that an error gives it."""
        self._system = [{"role": "system", "content": system}] if system else []
        self._fields: list[str] = []
        self._task: Task[Any]
        if refused := options.keys() & {"n", "tools"}:
            raise InvalidRequestError(f"A row gets one answer, so a table takes no {min(refused)}.")
        if labels is not None:
            if options:
                raise InvalidRequestError(
                    f"Labels are scored and not sampled, so they take no {min(options)}."
                )
            names = self.described["set of labels"] = (
                [labels] if isinstance(labels, str) else plain([*labels])
            )
            self._task, self.columns = tasks.classify(names, system), ["label", "probability"]
        elif (schema := options.pop("json_schema", None)) is not None:
            self._fields = _fields_of(schema)
            if "properties" in schema:  # Without a type, it would allow a number or a string too.
                schema = {"type": "object", **schema}
            self._task = tasks.under_schema(schema, options)
            self.columns = self._fields or ["reply"]
            self.described.pop("max_tokens", None)  # It may be raised, to retry the rows that ran out.
        else:
            self._task, self.columns = tasks.chat(options), ["reply"]
        self._scores, self._is_json = labels is not None, "json_schema" in self.described

    def ask(self, engine: Engine, model: ModelName, prompt: str, closed: Closed) -> Answer:
        if not prompt:
            return Answer({}, "The columns that the prompt names are empty in this row.")
        row = prompt if self._scores else [*self._system, {"role": "user", "content": prompt}]
        result: Classification | Reply | CorralError = bulk.answer_row(engine, model, self._task, row, closed)
        if isinstance(result, CorralError):
            return Answer({}, str(result))
        if isinstance(result, Classification):
            return Answer({"label": result.label, "probability": round(result.probability, 6)})
        cut = result.finish_reason == "length"
        if not self._is_json:
            return Answer({"reply": result.text}, result.warning, cut and not result.warning)
        if cut or result.warning:
            advice = (
                "The reply ran out of tokens. Raise --max-tokens, or bound the schema's strings and lists."
            )
            return Answer({}, result.warning or advice)
        value = json.loads(result.text)
        if not self._fields:
            return Answer({"reply": value})
        if not isinstance(value, dict | None):
            return Answer({}, f"The reply is not an object: {result.text}")
        return Answer(value or {})


def _fields_of(schema: dict[str, Any]) -> list[str]:
    """Return the names of the fields if a schema describes one kind of object, and otherwise none."""
    if str(schema.get("$ref")).startswith("#/$defs/"):  # Pydantic writes a recursive class like this.
        schema = schema.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/"), {})
    fields = schema.get("properties")
    is_closed = not (schema.get("additionalProperties") or schema.keys() & {"allOf", "anyOf", "oneOf"})
    return list(fields) if isinstance(fields, dict) and is_closed else []


def _prompt_filler(prompt: str, columns: list[str], source: Path) -> Callable[[Sequence[str]], str]:
    """Check a prompt's columns, and return a function from a row to its prompt, which is empty if its cells are."""
    names = [name.strip() for name in columns]
    listed = ", ".join(repr(name[:60]) for name in names[:_COLUMNS_NAMED])
    wanted = [found[1].strip() for found in _PLACEHOLDER.finditer(prompt) if found[1] is not None]
    if not wanted:
        raise InvalidRequestError(f"The prompt must name a column in braces. {source} has {listed}.")
    for name in wanted:
        if name not in names:
            raise InvalidRequestError(
                f"{source} has no column {name!r}, only {listed}. If a title is above its header, give --skip-rows. "
                "For a brace that is part of the prompt, write two."
            )
        if names.count(name) > 1:
            raise InvalidRequestError(f"{source} has several columns named {name!r}. Rename all but one.")
    places = {name: names.index(name) for name in wanted}

    def fill(row: Sequence[str]) -> str:
        if not any(row[place].strip() for place in places.values()):
            return ""
        return _PLACEHOLDER.sub(
            lambda found: found[0][0] if found[1] is None else row[places[found[1].strip()]], prompt
        )

    return fill
