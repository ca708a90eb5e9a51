"""A batch's input and output files in OpenAI's batch format, and the lock on any batch's output.

`InputRows` checks the input and keeps it in a temporary SQLite database, so memory stays flat however long the
file is. It gives the rows in an order that puts prompts with a shared prefix together, for the prefix cache.

The output is also the record of what is done. Each row is appended whole as it finishes, so a killed run leaves
at most a torn last line, and the next run resumes from the rows that succeeded.
"""

import hashlib
import json
import os
import shutil
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from filelock import lock_descriptor

from corral.core.errors import InvalidRequestError
from corral.core.files import atomic_write, lines_of

# Every row's id starts with this. A new way of making ids, or a new shape of output, needs a new version in it.
_ID_PREFIX = "batch_req_v1_"
_OUTPUT_LINE_START = '{"id": "batch_req_'
# A sort key has a checksum for each chunk of the prompt. Chunks double in size now and then, to keep keys short.
_FIRST_CHUNK_BYTES = 64
_CHUNKS_PER_DOUBLING = 256


@dataclass(frozen=True)
class Row:
    """One line of the input: a request, or the reason why the line is not one."""

    id: str
    """A hash of the request, so it is the same in every run and wherever the line moves."""
    custom_id: Any
    url: str
    body: bytes
    error: str | None
    """Why the line is invalid. Such a row has no `url` or `body`, and its `id` holds its line number."""


class InputRows:
    """The rows of an input file, and which of them an earlier run has answered."""

    def __init__(self, lines: Iterable[str], model: str | None) -> None:
        """Read all of `lines`. A `model` replaces the one that each request names."""
        self._model = model
        self._db = sqlite3.connect("")  # A temporary file that no other process sees.
        # Only a valid row has a `valid_custom_id`, since an invalid one may repeat another's `custom_id`.
        self._db.execute(
            "CREATE TABLE rows (line INTEGER PRIMARY KEY, id TEXT UNIQUE, valid_custom_id TEXT UNIQUE,"
            " done INTEGER DEFAULT 0, key BLOB, custom_id TEXT, url TEXT, body BLOB, error TEXT)"
        )
        self.count = self.done = 0
        for number, text in enumerate(lines, 1):
            if text := text.strip().removeprefix("\ufeff"):
                self._add(number, text)
                self.count += 1

    def _add(self, line: int, text: str) -> None:
        custom_id = "null"
        try:
            row = _parse_line(text)
            if type(row.get("custom_id")) not in (str, int):
                raise ValueError("it needs a custom_id, or if the file is a table, give --prompt")
            custom_id = json.dumps(row["custom_id"])
            url, body = _url_and_body(row)
            if duplicate := self._db.execute(
                "SELECT line FROM rows WHERE valid_custom_id = ?", [custom_id]
            ).fetchone():
                raise ValueError(f"its custom_id is also that of line {duplicate[0]}")
        except ValueError as error:
            values = [line, f"{_ID_PREFIX}line_{line}", custom_id, f"Line {line}: {error}."]
            self._db.execute("INSERT INTO rows (line, id, custom_id, error) VALUES (?, ?, ?, ?)", values)
            return
        body = body | {"model": self._model} if self._model else body
        request = f"{custom_id}\n{url}\n{json.dumps(body, sort_keys=True)}"
        digest = hashlib.sha256(request.encode()).hexdigest()[:32]
        self._db.execute(
            "INSERT INTO rows (line, id, valid_custom_id, custom_id, key, url, body) VALUES (?, ?, ?, ?, ?, ?, ?)",
            [
                line,
                _ID_PREFIX + digest,
                custom_id,
                custom_id,
                _sort_key(body),
                url,
                json.dumps(body).encode(),
            ],
        )

    def mark_done(self, row_id: str) -> bool:
        """Mark a row as answered. Return False if no row has this id, or if it is marked already."""
        marked = self._db.execute("UPDATE rows SET done = 1 WHERE id = ? AND NOT done", [row_id]).rowcount
        self.done += marked
        return marked == 1

    def keep_first(self, limit: int) -> None:
        """Leave out the rows after the first `limit`."""
        self._db.execute(
            "DELETE FROM rows WHERE line NOT IN (SELECT line FROM rows ORDER BY line LIMIT ?)", [limit]
        )
        self.count, self.done = self._db.execute(
            "SELECT count(*), count(nullif(done, 0)) FROM rows"
        ).fetchone()

    def pending(self) -> Iterator[Row]:
        """Yield the rows that are not yet answered, with prompts that share a prefix next to each other."""
        order = self._db.execute("SELECT line FROM rows WHERE NOT done ORDER BY key, line")
        for (line,) in order:
            query = "SELECT id, custom_id, url, body, error FROM rows WHERE line = ?"
            row_id, custom_id, url, body, error = self._db.execute(query, [line]).fetchone()
            yield Row(row_id, json.loads(custom_id), url, body, error)

    def close(self) -> None:
        self._db.close()


def _parse_line(text: str) -> dict[str, Any]:
    try:
        text.encode()
        row = json.loads(text)
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON ({error.msg} at column {error.colno}); write one request a line"
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(row, dict):
        raise ValueError("it is not a JSON object")
    return row


def _url_and_body(row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if str(row.get("method") or "POST").upper() != "POST":
        raise ValueError("its method must be POST")
    if not (isinstance(row.get("url"), str) and row["url"].isascii()):
        raise ValueError("it needs a url, such as /v1/chat/completions")
    if not isinstance(row.get("body"), dict):
        raise ValueError("it needs a body, which is a JSON object")
    return row["url"], row["body"]


def _sort_key(body: dict[str, Any]) -> bytes:
    parts = [body.get(name) for name in ("model", "messages", "prompt", "instructions", "input")]
    return prefix_key(json.dumps(parts, sort_keys=True).encode())


def prefix_key(prompt: bytes) -> bytes:
    """Return a checksum for each chunk of a prompt, so prompts that share a prefix get keys that share one."""
    size = _FIRST_CHUNK_BYTES
    checksums, start = [], 0
    while start < len(prompt):
        checksums.append(zlib.crc32(prompt[start : start + size]).to_bytes(4))
        start += size
        if len(checksums) % _CHUNKS_PER_DOUBLING == 0:
            size *= 2
    return b"".join(checksums)


def output_line(row: Row, outcome: dict[str, Any]) -> bytes:
    """Encode a row's line of the output. `outcome` holds its `response` or its `error`."""
    fields = {"id": row.id, "custom_id": row.custom_id, "response": None, "error": None} | outcome
    return json.dumps(fields).encode() + b"\n"  # ASCII, so that no reader splits a line at U+2028.


def open_lock(path: Path, source: Path) -> BinaryIO:
    """Check that a file can be the output for `source`, and open the file by which `locked` guards it.

    Closing that frees the lock. A `with` on the file itself runs no Python to do so, so Ctrl-C cannot skip it.
    """
    if path.exists() and source.samefile(path):
        raise InvalidRequestError(f"{path} is the input too. Name another output file.")
    if path.exists() and not path.is_file():
        raise InvalidRequestError(f"{path} is not an ordinary file, which the output must be to be resumed.")
    if not path.parent.is_dir():
        raise InvalidRequestError(f"The folder {path.parent} does not exist. Make it first.")
    return path.with_name(f".{path.name}.lock").open("ab")


@contextmanager
def locked(path: Path, lock: BinaryIO) -> Iterator[None]:
    """Keep other batches from the output `path`, and remove its `lock` file afterwards."""
    # A `FileLock` takes locks of the whole process, which Ctrl-C can leave held.
    with suppress(OSError):  # Some network file systems have no locks.
        if not (lock_descriptor(lock.fileno(), blocking=False) and os.fstat(lock.fileno()).st_nlink):
            raise InvalidRequestError(
                f"Another batch is writing to {path}. Wait for it, or name another file."
            )
    try:
        yield
    finally:
        if not lock.closed:  # After Ctrl-C this may run much later, when the name is another batch's.
            with suppress(OSError):  # Windows removes no open file.
                Path(lock.name).unlink()


@contextmanager
def open_output(path: Path, mark_done: Callable[[str], bool]) -> Iterator[BinaryIO]:
    """Open a locked output file for appending.

    Each row that an earlier run answered is passed to `mark_done`. Rows that failed are dropped from the file, so
    that they are tried again. A file with anything else in it is refused, and left as it is.
    """
    if path.exists():
        _drop_failed_rows(path, mark_done)
    with path.open("ab") as file:
        yield file
        os.fsync(file.fileno())


def _drop_failed_rows(path: Path, mark_done: Callable[[str], bool]) -> None:
    with atomic_write(path, durable=True, under_lock=True) as kept, path.open("rb") as old:
        shutil.copymode(path, kept.name)
        for number, line in enumerate(lines_of(old), 1):
            try:
                row_id = _answered_row_id(line)
                if row_id and not mark_done(row_id):
                    raise ValueError("answers a request that is not in the input, or was for another model")
            except ValueError as error:
                raise InvalidRequestError(
                    f"Line {number} of {path} {error}, so the batch cannot resume. "
                    "Name another output file, or give --overwrite."
                ) from None
            if row_id:
                kept.write(line.strip().encode(errors="surrogateescape") + b"\n")


def _answered_row_id(line: str) -> str | None:
    """Return the id in an output line whose request succeeded.

    A failed row, a blank line and the torn last line of a killed run give None. Other text raises `ValueError`.
    """
    if not line.strip():
        return None
    try:
        row = json.loads(line)
    except ValueError:
        torn = line.rstrip("\0")  # A power cut can leave zeros.
        if not line.endswith("\n") and torn.startswith(_OUTPUT_LINE_START[: len(torn)]):
            return None
        raise ValueError("is not JSON") from None
    match row:
        case {"id": str(row_id), "response": response} if row_id.startswith(_ID_PREFIX):
            return row_id if isinstance(response, dict) and response.get("status_code") == 200 else None
    raise ValueError("was not written by this version of `corral batch`")
