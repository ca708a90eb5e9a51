"""Compares the memory estimate with a worker's peak resident memory.

    python -m bench.memory MODEL [SETTINGS ...]

Each SETTINGS is a JSON object, and gives one row. Linux only.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import psutil

import corral


def row(model: str, settings: dict[str, Any]) -> str:
    """Load and exercise the model, and return a table row of the estimate against the measured peak."""
    # KV offloading to RAM has a limit that Corral enforces itself, so it needs no estimate.
    with corral.Engine(cache_ram=0, cache_disk=0, **settings) as engine:
        facts = engine.load(model)
        if facts.kind == "embedding":
            engine.embed(model, ["word " * facts.context], truncate=True)
        else:
            # A compute buffer is touched only as far as the KV cache is used, but filling a large one is slow.
            words = facts.context - 32 if facts.context <= 2048 else 520
            engine.complete(model, "word " * words, max_tokens=2, n=8)
        (worker,) = psutil.Process().children()
        peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[0])
    estimate = facts.memory.total
    given = ", ".join(f"{name}={value}" for name, value in settings.items())
    return f"| {given} | {facts.kv_tokens} | {estimate / 1e6:.0f} | {peak / 1e6:.0f} | {estimate / peak - 1:+.0%} |"


if __name__ == "__main__":
    for text in sys.argv[2:] or ["{}"]:
        print(row(sys.argv[1], json.loads(text)), flush=True)
