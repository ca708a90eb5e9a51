"""Parses durations and formats byte counts."""

import math
import re
from typing import Annotated

from pydantic import PlainValidator

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNIT_SECONDS)})", re.ASCII)
_DURATION = re.compile(rf"[+-]?(?:({_NUMBER})|(?:{_PART.pattern})+)", re.ASCII)
# Go's own durations end at 292 years. Clients send such numbers to mean "never".
_LONGEST_SECONDS = 2**63 / 1e9


def parse_duration(value: object) -> float:
    """Return the seconds in a number or in a Go duration such as `1h30m`, which is what Ollama's clients send.

    A negative duration means no limit, and gives `math.inf`.
    """
    if isinstance(value, str) and (match := _DURATION.fullmatch(text := value.strip())):
        total = float(
            match[1] or sum(float(count) * _UNIT_SECONDS[unit] for count, unit in _PART.findall(text))
        )
        value = -total if text.startswith("-") else total
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise ValueError("must be seconds, or a duration such as 30s, 5m or 1h30m, or -1 for no limit")
    return float(value) if 0 <= value < _LONGEST_SECONDS else math.inf


Duration = Annotated[float, PlainValidator(parse_duration, json_schema_input_type=float | str)]
"""A pydantic field of seconds, which accepts whatever `parse_duration` does."""


def format_bytes(count: int) -> str:
    """Format a byte count in decimal units, such as `1.5 GB`."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"
