"""The rows of an input file, ordered so that like prompts are neighbours. They live on disk, so memory stays flat."""

import hashlib
import json
import os
import shutil
import sqlite3
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from corral.core.errors import InvalidRequestError
from corral.core.files import atomic_write, lines_of

# In each row's id. A new way of making ids, or a new shape of output, needs a new number.
ID_PREFIX = "batch_req_v1_"

_KEY_CHARACTERS, _KEY_PIECES = 64, 256


@dataclass(frozen=True)
class Row:
    id: str
    """Made from what the row asks, so it is the same in every run and wherever the line moves."""
    custom_id: Any
    url: str
    body: bytes
    fault: str | None


class Rows:
    def __init__(self, lines: Iterable[str], model: str | None) -> None:
        """`model` replaces the one in each body."""
        self._model = model
        self._db = sqlite3.connect("")  # A temporary file that no other process sees.
        self._db.execute(
            "CREATE TABLE rows (line INTEGER PRIMARY KEY, id TEXT UNIQUE, claim TEXT UNIQUE,"
            " done INTEGER DEFAULT 0, key BLOB, custom_id TEXT, url TEXT, body BLOB, fault TEXT)"
        )
        self.count = self.done = 0
        for number, text in enumerate(lines, 1):
            if text := text.strip().removeprefix("\ufeff"):
                self._add(number, text)
                self.count += 1

    def _add(self, line: int, text: str) -> None:
        claim = "null"
        try:
            row = _parse(text)
            if type(row.get("custom_id")) not in (str, int):
                raise ValueError("it needs a custom_id")
            claim = json.dumps(row["custom_id"])
            url, body = _check(row)
            if twin := self._db.execute("SELECT line FROM rows WHERE claim = ?", [claim]).fetchone():
                raise ValueError(f"its custom_id is also that of line {twin[0]}")
        except ValueError as error:
            values = [line, f"{ID_PREFIX}line_{line}", claim, f"Line {line}: {error}."]
            self._db.execute("INSERT INTO rows (line, id, custom_id, fault) VALUES (?, ?, ?, ?)", values)
            return
        body = body | {"model": self._model} if self._model else body
        asked = f"{claim}\n{url}\n{json.dumps(body, sort_keys=True)}"
        digest = hashlib.sha256(asked.encode()).hexdigest()[:32]
        self._db.execute(
            "INSERT INTO rows (line, id, claim, custom_id, key, url, body) VALUES (?, ?, ?, ?, ?, ?, ?)",
            [line, ID_PREFIX + digest, claim, claim, _sort_key(body), url, json.dumps(body).encode()],
        )

    def mark_done(self, row_id: str) -> bool:
        """False if no row has this id, or it was marked before."""
        marked = self._db.execute("UPDATE rows SET done = 1 WHERE id = ? AND NOT done", [row_id]).rowcount
        self.done += marked
        return marked == 1

    def pending(self) -> Iterator[Row]:
        order = self._db.execute("SELECT line FROM rows WHERE NOT done ORDER BY key, line")
        for (line,) in order:
            query = "SELECT id, custom_id, url, body, fault FROM rows WHERE line = ?"
            row_id, custom_id, url, body, fault = self._db.execute(query, [line]).fetchone()
            yield Row(row_id, json.loads(custom_id), url, body, fault)

    def close(self) -> None:
        self._db.close()


def _parse(text: str) -> dict[str, Any]:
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


def _check(row: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if str(row.get("method") or "POST").upper() != "POST":
        raise ValueError("its method must be POST")
    if not (isinstance(row.get("url"), str) and row["url"].isascii()):
        raise ValueError("it needs a url, such as /v1/chat/completions")
    if not isinstance(row.get("body"), dict):
        raise ValueError("it needs a body, which is a JSON object")
    return row["url"], row["body"]


def _sort_key(body: dict[str, Any]) -> bytes:
    """A checksum for each piece of the prompt: prompts with a common start get keys with a common start."""
    prompt = json.dumps(
        [body.get(name) for name in ("model", "messages", "prompt", "instructions", "input")], sort_keys=True
    ).encode()
    size = _KEY_CHARACTERS
    pieces, start = [], 0
    while start < len(prompt):
        pieces.append(zlib.crc32(prompt[start : start + size]).to_bytes(4))
        start += size
        size *= 2 if len(pieces) % _KEY_PIECES == 0 else 1
    return b"".join(pieces)


# MERGED: The output file, which is also the record of what is done. Rows are appended whole, each as it finishes.


_OPENING = '{"id": "batch_req_'


def line_of(row_id: str, custom_id: Any, outcome: dict[str, Any]) -> bytes:
    row = {"id": row_id, "custom_id": custom_id, "response": None, "error": None} | outcome
    return json.dumps(row).encode() + b"\n"  # ASCII, so that no reader splits a line at U+2028.


@contextmanager
def appending(path: Path, mark_done: Callable[[str], bool]) -> Iterator[BinaryIO]:
    """Report each row that an earlier run answered, and drop those that failed, so that they are tried again."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise InvalidRequestError(f"{path} is not an ordinary file, which the output must be to be resumed.")
    if not path.parent.is_dir():
        raise InvalidRequestError(f"The folder {path.parent} does not exist. Make it first.")
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InvalidRequestError(
            f"Another batch is writing to {path}. Wait for it, or name another file."
        ) from None
    try:
        if path.exists():
            _keep_answers(path, mark_done)
        with path.open("ab") as file:
            yield file
            os.fsync(file.fileno())
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def _keep_answers(path: Path, mark_done: Callable[[str], bool]) -> None:
    with atomic_write(path, durable=True, under_lock=True) as kept, path.open("rb") as old:
        shutil.copymode(path, kept.name)
        for number, line in enumerate(lines_of(old), 1):
            try:
                row_id = _answered(line)
                if row_id and not mark_done(row_id):
                    raise ValueError("answers a request that is not in the input, or was for another model")
            except ValueError as error:
                raise InvalidRequestError(
                    f"Line {number} of {path} {error}, so the batch cannot resume. Name another output file."
                ) from None
            if row_id:
                kept.write(line.strip().encode(errors="surrogateescape") + b"\n")


def _answered(line: str) -> str | None:
    """The row's id if it succeeded; None if it failed, or is blank, or is the torn end that a kill left."""
    if not line.strip():
        return None
    try:
        row = json.loads(line)
    except ValueError:
        torn = line.rstrip("\0")  # A power cut can leave zeros.
        if not line.endswith("\n") and torn.startswith(_OPENING[: len(torn)]):
            return None
        raise ValueError("is not JSON") from None
    match row:
        case {"id": str(row_id), "response": response} if row_id.startswith(ID_PREFIX):
            return row_id if isinstance(response, dict) and response.get("status_code") == 200 else None
    raise ValueError("was not written by this version of `corral batch`")
