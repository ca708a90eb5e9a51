"""The record of a table's answered rows, from which its batch resumes. It is a SQLite file beside the output.

Invariants:
- An answer is committed as soon as its row finishes, so a killed run loses only the rows in flight.
- An answer belongs to a prompt, and not to a row's number, so rows may be added, moved or removed between runs.
  Equal prompts are told apart by how many came before.
- An output is replaced only if the journal has its checksum, so nobody's edits are lost.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from corral.batch.files import prefix_key
from corral.core.errors import InvalidRequestError

_VERSION = 1
_TABLES = f"""
    BEGIN;
    CREATE TABLE IF NOT EXISTS task (description TEXT);
    CREATE TABLE IF NOT EXISTS outputs (sha256 TEXT, confirmed INTEGER);
    CREATE TABLE IF NOT EXISTS answers (
        prompt_sha256 BLOB, repeat INTEGER, cells TEXT, error TEXT, cut INTEGER, PRIMARY KEY (prompt_sha256, repeat)
    );
    PRAGMA user_version = {_VERSION};
    COMMIT;
    CREATE TEMP TABLE rows (
        number INTEGER PRIMARY KEY, prompt_sha256 BLOB, repeat INTEGER, done INTEGER, key BLOB, prompt TEXT,
        UNIQUE (prompt_sha256, repeat)
    );
"""
_ANSWERED_ROWS = "rows JOIN answers USING (prompt_sha256, repeat)"


class Answer(NamedTuple):
    """What a row adds to the output."""

    cells: dict[str, Any]
    """The JSON value of each column. A row that failed may have none."""
    error: str | None = None
    cut: bool = False
    """Whether `max_tokens` ended the reply."""


class Journal:
    """The rows of this run, and the answers that this run and earlier ones gave. The caller holds the output's lock."""

    def __init__(self, output: Path, task: dict[str, Any], *, overwrite: bool) -> None:
        """Open the journal of an output. `task` is all besides a row's prompt that shapes its answer."""
        self._output, self._task = output, json.loads(json.dumps(task))
        path = output.with_name(f".{output.name}.progress")
        if overwrite:
            for stale in (path, Path(f"{path}-wal")):
                stale.unlink(missing_ok=True)
            output.unlink(missing_ok=True)
        elif output.exists() and not path.exists():
            raise self._refusal("exists already")
        self._scans: list[sqlite3.Cursor] = []
        self._db = sqlite3.connect(path, isolation_level=None)
        try:
            self._open(path)
        except BaseException:
            self._db.close()
            raise

    def _open(self, path: Path) -> None:
        # An exclusive lock needs no shared memory, which a network drive lacks.
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if self._value("PRAGMA user_version") > _VERSION:
            raise InvalidRequestError(f"{path} is from a newer Corral. Upgrade, or give --overwrite.")
        self._db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_TABLES}")
        if self._output.exists():
            if not self._value("SELECT 1 FROM outputs WHERE sha256 = ?", _checksum(self._output)):
                raise self._refusal("has changed since a batch wrote it")
        elif self._value("SELECT 1 FROM outputs WHERE confirmed"):
            # Whoever deletes the output means to start again.
            self._db.executescript("BEGIN; DELETE FROM answers; DELETE FROM outputs; COMMIT")
        if self._value("SELECT 1 FROM answers WHERE error IS NULL"):
            earlier = json.loads(self._value("SELECT description FROM task"))
            if changed := [
                name for name in earlier | self._task if earlier.get(name) != self._task.get(name)
            ]:
                raise self._refusal(f"was begun with another {changed[0]}")
        self._db.execute("REPLACE INTO task (rowid, description) VALUES (1, ?)", [json.dumps(self._task)])

    def add_rows(self, prompts: Iterable[str]) -> None:
        """Take the prompts of this run's rows, in order."""
        with self._db:
            self._db.execute("BEGIN")
            for prompt in prompts:
                digest = hashlib.sha256(prompt.encode()).digest()
                repeat = self._value("SELECT max(repeat) + 1 FROM rows WHERE prompt_sha256 = ?", digest) or 0
                done = self._value(
                    "SELECT error IS NULL FROM answers WHERE prompt_sha256 = ? AND repeat = ?", digest, repeat
                )
                values = [digest, repeat, bool(done), prefix_key(prompt.encode()), prompt]
                self._db.execute("INSERT INTO rows VALUES (NULL, ?, ?, ?, ?, ?)", values)

    def count_rows(self) -> tuple[int, int]:
        """Return the number of this run's rows, and how many of them an earlier run answered."""
        return self._value("SELECT count(*) FROM rows"), self._value("SELECT count(*) FROM rows WHERE done")

    def count_flaws(self) -> tuple[int, int]:
        """Return how many of this run's rows failed, and how many were cut by `max_tokens`."""
        failed, cut = self._db.execute(f"SELECT count(error), total(cut) FROM {_ANSWERED_ROWS}").fetchone()
        return failed, int(cut)

    def pending(self) -> Iterator[tuple[int, str]]:
        """Yield the number and the prompt of each row that is still to answer, with shared prefixes together."""
        for (number,) in self._scan("SELECT number FROM rows WHERE NOT done ORDER BY key, number"):
            yield number, self._value("SELECT prompt FROM rows WHERE number = ?", number)

    def record(self, number: int, answer: Answer) -> None:
        self._db.execute(
            "REPLACE INTO answers SELECT prompt_sha256, repeat, ?, ?, ? FROM rows WHERE number = ?",
            [json.dumps(answer.cells), answer.error, answer.cut, number],
        )

    def answers(self) -> Iterator[Answer]:
        """Yield the answer of each row, in the input's order."""
        for cells, error in self._scan(f"SELECT cells, error FROM {_ANSWERED_ROWS} ORDER BY number"):
            yield Answer(json.loads(cells), error)

    def record_output(self, written: Path) -> None:
        """Note a file that is about to become the output."""
        self._db.execute("INSERT INTO outputs VALUES (?, false)", [_checksum(written)])

    def confirm_output(self) -> None:
        """Note that the output is in place. Until then, its absence does not mean that it was deleted."""
        self._db.execute("UPDATE outputs SET confirmed = true")

    def close(self) -> None:
        # An unfinished query keeps the file locked, and a notebook keeps it alive in the traceback of a Ctrl-C.
        for cursor in self._scans:
            cursor.close()
        self._db.close()

    def _scan(self, query: str) -> sqlite3.Cursor:
        """Start a query whose reader may stop early."""
        self._scans.append(cursor := self._db.cursor())
        return cursor.execute(query)

    def _value(self, query: str, *parameters: object) -> Any:
        """Return the first value of a query's first row, or None if it has no row."""
        row = self._db.execute(query, parameters).fetchone()
        return row[0] if row else None

    def _refusal(self, cause: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self._output} {cause}. Name another output file, or give --overwrite.")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
