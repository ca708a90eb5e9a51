"""Terminal output and signals for the commands. Results go to standard output, and all else to standard error."""

import re
import signal
import sys
from collections.abc import Sequence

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


def print_reasoning(text: str) -> None:
    """Print a model's reasoning, dimmed, to standard error if that is a terminal. A pipe gets only the answer."""
    if sys.stderr.isatty():
        print(f"\x1b[2m{escape_controls(text)}\x1b[0m", end="", file=sys.stderr, flush=True)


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
