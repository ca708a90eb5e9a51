"""One line of the doctor's report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    text: str
    remedy: str | None = None
    fatal: bool = False
    """Corral cannot work until the remedy is applied. Otherwise the remedy is advice."""
