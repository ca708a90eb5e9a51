"""Writing to the terminal. Results go to standard output, and everything else to standard error."""

import re
import signal
import sys
from collections.abc import Sequence

# Text from a model or a file must not drive the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def tell(message: str) -> None:
    print(harmless(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def think_aloud(text: str) -> None:
    """Dimmed, and only for a reader: a pipe gets the answer alone."""
    if sys.stderr.isatty():
        print(f"\x1b[2m{harmless(text)}\x1b[0m", end="", file=sys.stderr, flush=True)


def interrupt_on(*signals: signal.Signals) -> None:
    """Make them raise `KeyboardInterrupt`. SIGINT needs this too: a shell starts a background job with it ignored."""
    for one in signals:
        signal.signal(one, signal.default_int_handler)


def complain(message: str) -> None:
    tell(f"corral: {message}")


def print_columns(rows: Sequence[tuple[str, ...]]) -> None:
    cells = [[harmless(" ".join(cell.splitlines())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
