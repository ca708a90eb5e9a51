"""The GPUs that this build of llama.cpp finds, and those among them that the settings choose."""

import logging
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass

from corral.config.model import Settings
from corral.core.errors import ModelError
from corral.llama import library

log = logging.getLogger(__name__)

# From ggml-backend.h.
_GPU, _INTEGRATED_GPU = 1, 2
_KINDS = {"mtl": "metal", "hip": "rocm"}


@dataclass(frozen=True)
class Device:
    handle: int
    kind: str
    """As the accelerator setting names it."""
    name: str
    is_gpu: bool
    uses_ram: bool
    free_bytes: int
    total_bytes: int


def found() -> list[Device]:
    library.start()
    get = library.bind("ggml_backend_dev_get", c_void_p, c_size_t)
    return [_describe(get(index)) for index in range(library.bind("ggml_backend_dev_count", c_size_t)())]


def _describe(handle: int) -> Device:
    bind, free, total = library.bind, c_size_t(), c_size_t()
    memory = bind("ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
    memory(handle, byref(free), byref(total))
    registry = bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(handle)
    kind = _kind(bind("ggml_backend_reg_name", c_char_p, c_void_p)(registry).decode())
    name = bind("ggml_backend_dev_description", c_char_p, c_void_p)(handle).decode(errors="replace")
    sort = bind("ggml_backend_dev_type", c_int, c_void_p)(handle)
    is_gpu, uses_ram = sort in (_GPU, _INTEGRATED_GPU), sort != _GPU or kind == "metal"
    return Device(handle, kind, name.strip(), is_gpu, uses_ram, free.value, total.value)


def _kind(name: str) -> str:
    return _KINDS.get(name.lower(), name.lower())


def choose(settings: Settings, devices: list[Device]) -> list[Device]:
    """The GPUs to use. They are of one kind, since two backends may drive the same card."""
    gpus = _first_found(settings.accelerator or "auto", [device for device in devices if device.is_gpu])
    if not gpus or settings.gpu_layers == 0:
        return []
    if settings.gpus:
        gpus = [_nth(gpus, index, "gpus") for index in dict.fromkeys(settings.gpus)]
    main = _nth(gpus, settings.main_gpu or 0, "main_gpu")
    if any(settings.tensor_split[len(gpus) :]):
        raise ModelError(
            f"tensor_split has {len(settings.tensor_split)} shares for {len(gpus)} GPUs. Give one for each."
        )
    return [main] if settings.split_mode == "none" else gpus


def _first_found(accelerators: str, gpus: list[Device]) -> list[Device]:
    wanted = [name.strip() for name in accelerators.split(",")]
    kinds = [*dict.fromkeys(gpu.kind for gpu in gpus), "cpu"]
    kind = next(filter(None, (_among(gpus, name) for name in wanted)), None)
    lacking = f"This build of llama.cpp finds no {wanted[0]} device"
    remedy = "`corral doctor` to see how to build for a GPU"
    if kind is None:
        raise ModelError(f"{lacking}. Set accelerator to {' or '.join(kinds)}, or run {remedy}.")
    if not _among(gpus, wanted[0]):
        log.warning("%s, so %s is used. Run %s.", lacking, kind, remedy)
    return [gpu for gpu in gpus if gpu.kind == kind]


def _among(gpus: list[Device], accelerator: str) -> str | None:
    """The kind that it stands for, if there is one here."""
    kinds = [gpu.kind for gpu in sorted(gpus, key=lambda gpu: gpu.uses_ram)] + ["cpu"]
    name = _kind(accelerator)
    # KoboldCpp's usecuda covers ROCm too.
    meant = {"auto": kinds, "cuda": ["cuda", "rocm"]}.get(name, [name])
    return next((kind for kind in meant if kind in kinds), None)


def _nth(gpus: list[Device], index: int, setting: str) -> Device:
    if index >= len(gpus):
        raise ModelError(f"{setting} names GPU {index}, but the GPUs are 0 to {len(gpus) - 1}.")
    return gpus[index]
