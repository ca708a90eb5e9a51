"""Writes the server's log to standard error: one line for each entry, whatever its text holds."""

import json
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from queue import SimpleQueue

from corral.config.server import LogConfig

_BACKLOG_BYTES = 2**24
_LAST_LINES_SECONDS = 1
# To wake the writer for each line would cost a small request more than the line itself.
_SECONDS_BETWEEN_WRITES = 0.02


@contextmanager
def logging_to_stderr(logs: LogConfig) -> Iterator[None]:
    """Send Corral's log to standard error, with uvicorn's and asyncio's entries and Python's warnings."""
    handler = _Handler()
    handler.setFormatter(_Formatter(as_json=logs.log_format == "json"))
    own = logging.getLogger("corral")
    usual_level = own.level
    own.setLevel(logging.INFO)
    logging.getLogger().addHandler(handler)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        logging.getLogger().removeHandler(handler)
        own.setLevel(usual_level)
        handler.finish()


class _Formatter(logging.Formatter):
    """Formats an entry as JSON, or as text. In text, only an entry with fields is logfmt; a sentence stays one."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        event, fields = record.getMessage(), getattr(record, "fields", {})
        if record.exc_info:
            fields = fields | {"exception": self.formatException(record.exc_info)}
        if not (fields or self._as_json):
            return _printable(" ".join(event.splitlines()))
        at = datetime.fromtimestamp(record.created, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        entry = {"time": at, "level": record.levelname.lower(), "event": event, **fields}
        if self._as_json:
            return json.dumps(entry, default=repr)
        return " ".join(f"{name}={_quoted(_printable(str(value)))}" for name, value in entry.items())


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if " " in text or "=" in text or '"' in text else text


def _printable(text: str) -> str:
    """Escape whatever could end the line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class _Handler(logging.Handler):
    """Writes on a thread of its own, so that a full pipe or a paused terminal holds up no request."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        self._queued_bytes = self._written_bytes = self._dropped = 0
        self._is_finished = False
        self._writer = threading.Thread(target=self._write, name="corral-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._queued_bytes - self._written_bytes > _BACKLOG_BYTES:
            self._dropped += 1
            return
        if self._dropped:
            text = f"{self._dropped} lines of the log were dropped, since nothing read them."
            self._put(logging.makeLogRecord({"msg": text, "levelname": "WARNING"}))
            self._dropped = 0
        self._put(record)

    def _put(self, record: logging.LogRecord) -> None:
        line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        self._queued_bytes += len(line)
        self._lines.put(line)

    def finish(self) -> None:
        self._is_finished = True
        self._lines.put(b"")
        self._writer.join(_LAST_LINES_SECONDS)

    def _write(self) -> None:
        while not (self._is_finished and self._lines.empty()):
            lines = self._lines.get() + b"".join(self._lines.get() for _ in range(self._lines.qsize()))
            rest = memoryview(lines)
            # The server outlives its terminal, and a full disk. Not sys.stderr, whose lock would hold up the exit.
            with suppress(OSError):
                while rest:
                    rest = rest[os.write(sys.stderr.fileno(), rest) :]
            self._written_bytes += len(lines)
            time.sleep(_SECONDS_BETWEEN_WRITES)
