"""The `corral doctor` command, which checks the llama.cpp build, the hardware, the folders and the models.

The build is examined in a child process, so that one which crashes on this CPU is reported like any other fault.
"""

import os
import platform
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path
from typing import Any

import psutil
import typer

from corral.catalog import Catalog, ModelInfo
from corral.catalog.fit import largest_file
from corral.cli import unused_gpu
from corral.cli.flags import AsJson, flags_for
from corral.cli.terminal import escape_controls, print_json
from corral.config.backends import TRANSFORMERS
from corral.config.server import Sources
from corral.core import extras
from corral.core.errors import CorralError, ModelError
from corral.core.files import cache_folder
from corral.core.units import format_bytes
from corral.runtime import machine
from corral.runtime.survey import Survey, SurveyedDevice, take_survey

_REBUILD = (
    "Compile it on this machine: `make install` in a clone, or "
    "`pip install --force-reinstall --no-cache-dir --no-binary llama-cpp-python {binding}`."
)
# llama.cpp's name for each instruction set that matters to its speed, and Linux's.
_FEATURES = {
    "SSSE3": "ssse3",
    "AVX": "avx",
    "AVX2": "avx2",
    "F16C": "f16c",
    "FMA": "fma",
    "BMI2": "bmi2",
    "AVX_VNNI": "avx_vnni",
    "AVX512": "avx512f",
    "AVX512_VNNI": "avx512_vnni",
    "AVX512_BF16": "avx512_bf16",
    "AMX_INT8": "amx_int8",
    "NEON": "asimd",
    "DOTPROD": "asimddp",
    "MATMUL_INT8": "i8mm",
    "SVE": "sve",
}
# A driver's tool, which shows that the machine has such a GPU, and the flag that builds for it.
_BYTES_PER_PARAMETER = {"Q4_K_M": 0.61, "Q8_0": 1.06}
_LOW_DISK_BYTES = 2 * 10**9
_MAX_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Finding:
    """One line of the report, with the remedy if something is wrong."""

    subject: str
    text: str
    remedy: str | None = None
    fatal: bool = False
    """Whether Corral cannot work until the remedy is applied. If not, the remedy is only advice."""


@flags_for("sources", Sources)
def doctor(sources: dict[str, Any], as_json: AsJson = False) -> None:
    """Check the build, the devices, memory and folders.

    Each problem is shown with its remedy. The exit status is 1 if something stops Corral from working.
    """
    findings = []
    for finding in _findings(Sources.from_keywords(sources).paths):
        findings.append(finding)
        if not as_json:
            print(escape_controls(f"{finding.subject:<13}{finding.text}"), flush=True)
            if finding.remedy:
                print(escape_controls(f"{'  Fix' if finding.fatal else '  Advice':<13}{finding.remedy}"))
    if as_json:
        print_json(findings)
    raise typer.Exit(1 if any(finding.fatal for finding in findings) else 0)


def _findings(models_dirs: list[Path]) -> Iterator[Finding]:
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield Finding("Corral", f"{version('corral')}, {python}")
    yield from _check_build()
    yield from _describe_cores_and_memory()
    yield check_folder("Cache", cache_folder())
    try:
        catalog = Catalog(models_dirs=models_dirs)
        yield check_folder("Home", catalog.home)
        yield from _check_models(catalog)
    except (CorralError, OSError) as error:
        yield Finding(
            "Models", str(error), "Check --models-dir, CORRAL_MODELS_DIR and CORRAL_HOME.", fatal=True
        )


def _check_build() -> Iterator[Finding]:
    """Check that llama.cpp starts, is the pinned version, and suits this CPU and its GPUs."""
    survey = take_survey()
    if isinstance(survey, str):
        yield Finding("Build", f"llama.cpp does not start: {survey}", _rebuild_remedy(), fatal=True)
        yield _describe_cpu(_cpu_features())
        return
    pinned = _binding_requirement().partition("==")[2] or survey.version
    text = f"llama-cpp-python {survey.version}"
    if survey.version == pinned:
        yield Finding("Build", text)
    else:
        yield Finding("Build", f"{text}, but Corral needs {pinned}", _rebuild_remedy(), fatal=True)
    yield _describe_cpu(features := _cpu_features())
    yield check_instruction_sets(survey.features, features)
    yield _check_kernels(survey)
    yield from _check_gpus([device for device in survey.devices if device.is_gpu])


def _binding_requirement() -> str:
    """Return Corral's requirement of llama-cpp-python, with its pinned version if that is known."""
    with suppress(PackageNotFoundError, StopIteration):
        return next(line for line in requires("corral") or () if line.startswith("llama-cpp-python"))
    return "llama-cpp-python"


def _rebuild_remedy() -> str:
    return _REBUILD.format(binding=_binding_requirement())


def _cpu_features() -> list[str] | None:
    """Return this CPU's instruction sets by llama.cpp's names, or None where the system does not list them."""
    with suppress(OSError, IndexError):
        info = Path("/proc/cpuinfo").read_text()
        flags = re.findall(r"^(?:flags|Features)\s*:(.*)", info, re.MULTILINE)[0].split()
        return [name for name, flag in _FEATURES.items() if flag in flags]
    return None


def _describe_cpu(features: list[str] | None) -> Finding:
    return Finding(
        "CPU has", "not known" if features is None else " ".join(features) or "no vector instructions"
    )


def check_instruction_sets(system_info: str, features: list[str] | None) -> Finding:
    """Compare the instruction sets that llama.cpp was compiled for with those that the CPU has."""
    compiled = [name for name in _FEATURES if re.search(rf"\b{name} = 1", system_info)]
    text = " ".join(compiled) or "no vector instructions"
    if features is None:
        return Finding("Built for", text)
    if missing := [name for name in compiled if name not in features]:
        text += f"; this CPU lacks {' '.join(missing)}, so models will crash"
        return Finding("Built for", text, _rebuild_remedy(), fatal=True)
    if unused := [name for name in features if name not in compiled]:
        return Finding("Built for", f"{text}; it leaves {' '.join(unused)} unused", _rebuild_remedy())
    return Finding("Built for", text)


def _check_kernels(survey: Survey) -> Finding:
    """Say whose attention and matrix products run on the CPU, unless a model's settings choose ggml's."""
    if not survey.why_no_kernels:
        return Finding("CPU kernels", f"Corral's, with {survey.instruction_sets[0].upper()}")
    remedy = None if survey.instruction_sets else "Install a C++ compiler, and then install Corral again."
    return Finding("CPU kernels", f"ggml's, which are slower: {survey.why_no_kernels}", remedy)


def _check_gpus(gpus: list[SurveyedDevice]) -> Iterator[Finding]:
    for gpu in gpus:
        index = [other for other in gpus if other.kind == gpu.kind].index(gpu)
        memory = f"{format_bytes(gpu.free_bytes)} free of {format_bytes(gpu.total_bytes)}"
        yield Finding("GPU", f"{gpu.kind} {index}: {gpu.name}, {memory}")
    if gpus:
        return
    if advice := unused_gpu.advice():
        yield Finding("GPU", *advice)
    else:
        yield Finding("GPU", "none; for one, build with CMAKE_ARGS=-DGGML_CUDA=ON or -DGGML_VULKAN=ON")


def _describe_cores_and_memory() -> Iterator[Finding]:
    yield Finding("Cores", f"{machine.usable_cores()} for models, of {os.cpu_count()} logical")
    text = f"{format_bytes(machine.free_bytes())} free of {format_bytes(psutil.virtual_memory().total)}"
    limit = machine.memory_limit()
    yield Finding(
        "Memory", f"{text}; " + (f"the cgroup allows {format_bytes(limit)}" if limit else "no cgroup limit")
    )


def check_folder(subject: str, path: Path) -> Finding:
    """Check that a folder is writable and has free space. It need not exist yet."""
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):  # noqa: PTH112 (never raises)
        remedy = f"Make {nearest} a folder that you may write to, or set CORRAL_HOME to another."
        return Finding(subject, f"{path} cannot be written to", remedy, fatal=True)
    free = shutil.disk_usage(nearest).free
    remedy = "Free some space (`corral cache clear`, `corral rm`), or set CORRAL_HOME to a larger disk."
    return Finding(subject, f"{path}, {format_bytes(free)} free", remedy if free < _LOW_DISK_BYTES else None)


def _check_models(catalog: Catalog) -> Iterator[Finding]:
    """Report the size of model that fits in free RAM, and which listed models would not load."""
    room = max(largest_file(machine.free_bytes()), 0)
    counts = [f"{room / each / 1e9:.1f}B parameters at {name}" for name, each in _BYTES_PER_PARAMETER.items()]
    yield Finding("Fits in RAM", f"files up to about {format_bytes(room)}: {', or '.join(counts)}")
    infos = catalog.list()
    broken = [info for info in infos if info.problem]
    usable = [info for info in infos if not info.problem]
    large = [info for info in usable if info.size_bytes > room]
    by_remedy: defaultdict[str | None, list[ModelInfo]] = defaultdict(list)
    for info in usable:
        by_remedy[_missing_extra(info)].append(info)
    loadable = [info for info in by_remedy.pop(None, []) if info.size_bytes <= room]
    yield Finding("Models", f"{len(loadable)} of {len(infos)} listed should load")
    for remedy, lacking in by_remedy.items():
        yield Finding("No backend", _names(lacking), remedy)
    if large:
        remedy = "Choose a smaller quantisation, free some memory, or use a GPU."
        yield Finding("Too large", _names(large), remedy)
    if broken:
        yield Finding("Unusable", _names(broken), "`corral list` gives the reason for each.")


def _missing_extra(info: ModelInfo) -> str | None:
    """Return the advice to install the extra that the model's backend needs, or None if it has all it needs."""
    try:
        if info.reference or info.backend == TRANSFORMERS:
            extras.require("That", "grpc" if info.reference else "transformers")
    except ModelError as error:
        return str(error)
    return None


def _names(infos: Sequence[ModelInfo]) -> str:
    more = f" and {len(infos) - _MAX_NAMES_SHOWN} more" if len(infos) > _MAX_NAMES_SHOWN else ""
    return ", ".join(info.name for info in infos[:_MAX_NAMES_SHOWN]) + more
