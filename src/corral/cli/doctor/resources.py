"""Examines the cores, the memory and the folders, and which models they suit."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from corral.catalog import Catalog, ModelInfo
from corral.cli.doctor.finding import Finding
from corral.cli.terminal import size
from corral.config.backends import TRANSFORMERS
from corral.core import extras
from corral.core.errors import ModelError
from corral.runtime import machine

# A worker beside its weights, roughly: the process, the smallest pool, and compute. Loading works it out exactly.
_PROCESS_BYTES, _OVERHEAD = 250 * 10**6, 1.15
_BYTES_PER_PARAMETER = {"Q4_K_M": 0.61, "Q8_0": 1.06}
_LOW_DISK_BYTES = 2 * 10**9
_MOST_NAMED = 5


def cores_and_memory() -> Iterator[Finding]:
    yield Finding("Cores", f"{machine.usable_cores()} for models, of {os.cpu_count()} logical")
    text = f"{size(machine.free_bytes())} free of {size(psutil.virtual_memory().total)}"
    limit = machine.memory_limit()
    yield Finding(
        "Memory", f"{text}; " + (f"the cgroup allows {size(limit)}" if limit else "no cgroup limit")
    )


def folder(subject: str, path: Path) -> Finding:
    """One that Corral writes to. It need not exist yet."""
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):  # noqa: PTH112 (never raises)
        remedy = f"Make {nearest} a folder that you may write to, or set CORRAL_HOME to another."
        return Finding(subject, f"{path} cannot be written to", remedy, fatal=True)
    free = shutil.disk_usage(nearest).free
    remedy = "Free some space (`corral cache clear`, `corral rm`), or set CORRAL_HOME to a larger disk."
    return Finding(subject, f"{path}, {size(free)} free", remedy if free < _LOW_DISK_BYTES else None)


def models(catalog: Catalog) -> Iterator[Finding]:
    room = max(machine.free_bytes() - _PROCESS_BYTES, 0) / _OVERHEAD
    counts = [f"{room / each / 1e9:.1f}B parameters at {name}" for name, each in _BYTES_PER_PARAMETER.items()]
    yield Finding("Fits in RAM", f"files up to about {size(int(room))}: {', or '.join(counts)}")
    infos = catalog.list()
    broken = [info for info in infos if info.problem]
    usable = [info for info in infos if not info.problem]
    large = [info for info in usable if info.size_bytes > room]
    by_remedy: defaultdict[str | None, list[ModelInfo]] = defaultdict(list)
    for info in usable:
        by_remedy[_missing_extra(info)].append(info)
    loadable = sum(info.size_bytes <= room for info in by_remedy.pop(None, []))
    yield Finding("Models", f"{loadable} of {len(infos)} listed should load")
    for remedy, lacking in by_remedy.items():
        yield Finding("No backend", _names(lacking), remedy)
    if large:
        remedy = "Choose a smaller quantisation, free some memory, or use a GPU."
        yield Finding("Too large", _names(large), remedy)
    if broken:
        yield Finding("Unusable", _names(broken), "`corral list` gives the reason for each.")


def _missing_extra(info: ModelInfo) -> str | None:
    try:
        if info.reference or info.backend == TRANSFORMERS:
            extras.require("That", "grpc" if info.reference else "transformers")
    except ModelError as error:
        return str(error)
    return None


def _names(infos: Sequence[ModelInfo]) -> str:
    more = f" and {len(infos) - _MOST_NAMED} more" if len(infos) > _MOST_NAMED else ""
    return ", ".join(info.name for info in infos[:_MOST_NAMED]) + more
