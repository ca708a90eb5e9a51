"""Terminal output and signals for the commands. Results go to standard output, and all else to standard error."""

import json
import re
import signal
import sys
from collections.abc import Sequence

import msgspec
from pydantic_core import to_jsonable_python

from corral.catalog.fit import Fit

FIT_WORDS: dict[Fit, str] = {
    "gpu": "fits on the GPU",
    "partly gpu": "fits partly on the GPU",
    "cpu": "fits in RAM",
    "too large": "too large for this machine",
}

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escape_controls(text: str) -> str:
    """Escape control characters, so that text from a model or a file cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def tell(message: str) -> None:
    """Print a message to standard error, on one line."""
    print(escape_controls(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def complain(message: str) -> None:
    """Print an error or a warning to standard error, after the program's name."""
    tell(f"corral: {message}")


def can_ask() -> bool:
    """Return whether there is a user to see a question and to answer it."""
    return bool(sys.stdin) and sys.stdin.isatty() and sys.stderr.isatty()


def confirm(question: str, *, default: bool) -> bool:
    """Ask a question in the terminal. Enter gives the default, and Ctrl-D means no."""
    print(escape_controls(question), "[Y/n]" if default else "[y/N]", end=" ", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    return default if answer.isspace() else answer.strip().lower() in ("y", "yes")


def print_json(value: object) -> None:
    """Print a value as JSON. It is all ASCII, so that no text in it can drive the terminal."""
    print(json.dumps(msgspec.to_builtins(value, enc_hook=_as_plain_data), indent=2), flush=True)


def _as_plain_data(value: object) -> object:
    return to_jsonable_python(value, fallback=str)


def interrupt_on(*signals: signal.Signals) -> None:
    """Make these signals raise `KeyboardInterrupt`.

    Even SIGINT needs this, because a shell starts a background job with it ignored.
    """
    for one in signals:
        signal.signal(one, signal.default_int_handler)


def print_columns(rows: Sequence[tuple[str, ...]]) -> None:
    """Print rows as a table with aligned columns."""
    cells = [[escape_controls(" ".join(cell.splitlines())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
