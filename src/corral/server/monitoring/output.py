"""A server's log on its way to standard error: one line for each entry, whatever its text holds."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

import structlog
from structlog.typing import EventDict

from corral.core.logs import Logs

_BACKLOG_BYTES = 2**24
_LAST_LINES_SECONDS = 1


@contextmanager
def logging_to_stderr(logs: Logs) -> Iterator[None]:
    """Takes uvicorn's and asyncio's entries too, and Python's warnings."""
    handler = _Handler()
    handler.setFormatter(_formatter(logs))
    logging.getLogger("corral").setLevel(logging.INFO)
    logging.getLogger().addHandler(handler)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        logging.getLogger().removeHandler(handler)
        handler.finish()


def _formatter(logs: Logs) -> logging.Formatter:
    render = structlog.processors.JSONRenderer() if logs.log_format == "json" else _as_text
    return structlog.stdlib.ProcessorFormatter(
        processors=[
            structlog.processors.TimeStamper("iso", key="time"),
            structlog.stdlib.add_log_level,
            _with_fields,
            structlog.processors.format_exc_info,
            structlog.stdlib.ProcessorFormatter.remove_processors_meta,
            render,
        ]
    )


def _with_fields(_logger: object, _method: str, entry: EventDict) -> EventDict:
    return {**entry, **getattr(entry["_record"], "fields", {})}


_LOGFMT = structlog.processors.LogfmtRenderer()


def _as_text(logger: object, method: str, entry: EventDict) -> str:
    """A sentence stays a sentence. Only an entry with fields is written as logfmt."""
    if entry.keys() == {"event", "time", "level"}:
        return _printable(" ".join(entry["event"].splitlines()))
    fields = {name: _printable(str(value)) for name, value in entry.items()}
    return _LOGFMT(logger, method, {"time": fields["time"], "level": fields["level"], **fields})


def _printable(text: str) -> str:
    """So that it can neither end the line nor drive a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class _Handler(logging.Handler):
    """Writes on a thread of its own, so that a full pipe or a paused terminal holds up no request."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        self._queued_bytes = self._written_bytes = self._dropped = 0
        self._writer = threading.Thread(target=self._write, name="corral-log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._queued_bytes - self._written_bytes > _BACKLOG_BYTES:
            self._dropped += 1
            return
        if self._dropped:
            words = f"{self._dropped} lines of the log were dropped, since nothing read them."
            self._put(logging.makeLogRecord({"msg": words, "levelname": "WARNING"}))
            self._dropped = 0
        self._put(record)

    def _put(self, record: logging.LogRecord) -> None:
        line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        self._queued_bytes += len(line)
        self._lines.put(line)

    def finish(self) -> None:
        self._lines.put(b"")
        self._writer.join(_LAST_LINES_SECONDS)

    def _write(self) -> None:
        while line := self._lines.get():
            rest = memoryview(line)
            # The server outlives its terminal, and a full disk. Not sys.stderr, whose lock would hold up the exit.
            with suppress(OSError):
                while rest:
                    rest = rest[os.write(sys.stderr.fileno(), rest) :]
            self._written_bytes += len(line)
