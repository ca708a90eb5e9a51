"""Examines the build of llama.cpp against this processor and its GPUs, from outside the process that loads it."""

import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path

import msgspec

from corral.cli.doctor.finding import Finding
from corral.cli.terminal import size

_SECONDS = 60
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
_DRIVERS = {"nvidia-smi": "-DGGML_CUDA=ON", "rocminfo": "-DGGML_HIP=ON"}


class _Device(msgspec.Struct, eq=False):
    kind: str
    name: str
    is_gpu: bool
    free_bytes: int
    total_bytes: int


class _Survey(msgspec.Struct):
    version: str
    features: str
    devices: list[_Device]


def examine() -> Iterator[Finding]:
    survey = _survey()
    if isinstance(survey, str):
        yield Finding("Build", f"llama.cpp does not start: {survey}", _rebuild(), fatal=True)
        yield _processor(cpu_features())
        return
    pinned = _binding().partition("==")[2] or survey.version
    text = f"llama-cpp-python {survey.version}"
    if survey.version == pinned:
        yield Finding("Build", text)
    else:
        yield Finding("Build", f"{text}, but Corral needs {pinned}", _rebuild(), fatal=True)
    yield _processor(features := cpu_features())
    yield compare(survey.features, features)
    yield from _gpus([device for device in survey.devices if device.is_gpu])


def _survey() -> _Survey | str:
    """Or why there is none."""
    command = [sys.executable, "-P", "-m", "corral.llama.survey"]
    try:
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return f"it did not answer in {_SECONDS} seconds"
    if ended.returncode < 0:
        return f"it crashed ({signal.strsignal(-ended.returncode)})"
    try:
        return msgspec.json.decode(ended.stdout.strip().rpartition("\n")[2], type=_Survey)
    except msgspec.DecodeError:
        return ended.stderr.strip().rpartition("\n")[2] or f"exit status {ended.returncode}"


def _binding() -> str:
    with suppress(PackageNotFoundError, StopIteration):
        return next(line for line in requires("corral") or () if line.startswith("llama-cpp-python"))
    return "llama-cpp-python"


def _rebuild() -> str:
    return _REBUILD.format(binding=_binding())


def cpu_features() -> list[str] | None:
    """None where the system does not say."""
    with suppress(OSError, IndexError):
        info = Path("/proc/cpuinfo").read_text()
        flags = re.findall(r"^(?:flags|Features)\s*:(.*)", info, re.MULTILINE)[0].split()
        return [name for name, flag in _FEATURES.items() if flag in flags]
    return None


def _processor(features: list[str] | None) -> Finding:
    return Finding(
        "CPU has", "not known" if features is None else " ".join(features) or "no vector instructions"
    )


def compare(system_info: str, features: list[str] | None) -> Finding:
    compiled = [name for name in _FEATURES if re.search(rf"\b{name} = 1", system_info)]
    text = " ".join(compiled) or "no vector instructions"
    if features is None:
        return Finding("Built for", text)
    if missing := [name for name in compiled if name not in features]:
        text += f"; this CPU lacks {' '.join(missing)}, so models will crash"
        return Finding("Built for", text, _rebuild(), fatal=True)
    if unused := [name for name in features if name not in compiled]:
        return Finding("Built for", f"{text}; it leaves {' '.join(unused)} unused", _rebuild())
    return Finding("Built for", text)


def _gpus(gpus: list[_Device]) -> Iterator[Finding]:
    for gpu in gpus:
        index = [other for other in gpus if other.kind == gpu.kind].index(gpu)
        memory = f"{size(gpu.free_bytes)} free of {size(gpu.total_bytes)}"
        yield Finding("GPU", f"{gpu.kind} {index}: {gpu.name}, {memory}")
    if gpus:
        return
    if tool := next(filter(shutil.which, _DRIVERS), None):
        remedy = f"Check that `{tool}` lists it, then build with `CMAKE_ARGS={_DRIVERS[tool]} make install`."
        yield Finding("GPU", "a driver is installed, but this build finds no GPU", remedy)
    else:
        yield Finding("GPU", "none; for one, build with CMAKE_ARGS=-DGGML_CUDA=ON or -DGGML_VULKAN=ON")
