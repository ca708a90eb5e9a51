"""The output file, which is also the record of what is done. Rows are appended whole, each as it finishes."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from corral.batch.files import ID_PREFIX
from corral.core.errors import InvalidRequestError
from corral.core.textfiles import lines_of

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
    scratch = path.with_name(f".{path.name}.part")
    try:
        with scratch.open("wb") as kept, path.open("rb") as old:
            shutil.copymode(path, scratch)
            for number, line in enumerate(lines_of(old), 1):
                try:
                    row_id = _answered(line)
                    if row_id and not mark_done(row_id):
                        raise ValueError(
                            "answers a request that is not in the input, or was for another model"
                        )
                except ValueError as error:
                    raise InvalidRequestError(
                        f"Line {number} of {path} {error}, so the batch cannot resume. Name another output file."
                    ) from None
                if row_id:
                    kept.write(line.strip().encode(errors="surrogateescape") + b"\n")
            kept.flush()
            os.fsync(kept.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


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
