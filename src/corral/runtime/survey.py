"""Asks llama.cpp about its build and its devices, and works out how much memory the machine has for a model.

llama.cpp is loaded in a child process, since a build that does not suit the machine crashes.
"""

import signal
import subprocess
import sys
from functools import cache

import msgspec
import psutil

from corral.catalog.fit import Capacity
from corral.runtime import machine

_TIMEOUT_SECONDS = 60
# The rest is left to the system and to the user's other programs.
_RAM_SHARE, _GPU_SHARE = 0.8, 0.9


class SurveyedDevice(msgspec.Struct, eq=False):
    kind: str
    name: str
    is_gpu: bool
    free_bytes: int
    total_bytes: int
    uses_ram: bool = False


class Survey(msgspec.Struct):
    """The child process's report on the llama.cpp build and its devices."""

    version: str
    features: str
    devices: list[SurveyedDevice]
    instruction_sets: list[str]
    """The forms of Corral's native library that this CPU runs, fastest first."""
    why_no_kernels: str | None
    """Why ggml's kernels run on the CPU instead of Corral's, if they do."""


def take_survey() -> Survey | str:
    """Load llama.cpp in a child process, and return its report or the reason why it gave none."""
    command = [sys.executable, "-P", "-m", "corral.llama.build_info"]
    try:
        ended = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"it did not answer in {_TIMEOUT_SECONDS} seconds"
    if ended.returncode < 0:
        return f"it crashed ({signal.strsignal(-ended.returncode)})"
    try:
        return msgspec.json.decode(ended.stdout.strip().rpartition("\n")[2], type=Survey)
    except msgspec.DecodeError:
        return ended.stderr.strip().rpartition("\n")[2] or f"exit status {ended.returncode}"


@cache
def capacity() -> Capacity:
    """Return the memory that a model could have with the machine to itself.

    What is free now does not count, since a download outlasts it and a loaded model can be evicted.
    """
    ram_bytes = min(int(psutil.virtual_memory().total * _RAM_SHARE), machine.memory_limit() or sys.maxsize)
    survey = take_survey()
    found = [] if isinstance(survey, str) else [device for device in survey.devices if device.is_gpu]
    # A load takes the GPUs of one kind, and discrete ones if there are any.
    found = [gpu for gpu in found if not gpu.uses_ram] or found
    gpus = [gpu for gpu in found if gpu.kind == found[0].kind]
    gpu_bytes = int(sum(gpu.total_bytes for gpu in gpus) * _GPU_SHARE)
    uses_ram = any(gpu.uses_ram for gpu in gpus)
    return Capacity(ram_bytes, min(gpu_bytes, ram_bytes) if uses_ram else gpu_bytes, uses_ram)
