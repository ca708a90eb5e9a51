"""Lists the devices that this build of llama.cpp finds, and chooses the GPUs that the settings ask for."""

import logging
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass

from corral.config.model import Settings
from corral.core.errors import ModelError
from corral.llama import library

log = logging.getLogger(__name__)

# Values of ggml_backend_dev_type, from ggml-backend.h.
_CPU, _GPU, _INTEGRATED_GPU, _ACCELERATOR, _META = range(5)
# The backends whose name in ggml differs from their name in the accelerator setting.
_KINDS = {"mtl": "metal", "hip": "rocm"}


@dataclass(frozen=True)
class Device:
    """A CPU or GPU that ggml can compute on. `handle` is its `ggml_backend_dev_t`."""

    handle: int
    kind: str
    """The device's ggml backend, as the accelerator setting names it: cpu, cuda, metal and so on."""
    name: str
    is_gpu: bool
    uses_ram: bool
    """Whether the device's memory is the system's RAM, as with Metal and integrated GPUs."""
    free_bytes: int
    total_bytes: int
    id: str = ""
    """The name by which ggml tells the device from others, such as CUDA0."""


def find_all() -> list[Device]:
    """List every device that ggml finds, the CPU included."""
    library.start()
    get = library.bind("ggml_backend_dev_get", c_void_p, c_size_t)
    return [describe(get(index)) for index in range(library.bind("ggml_backend_dev_count", c_size_t)())]


def cpu_handle() -> int:
    """Return the `ggml_backend_dev_t` of the CPU."""
    return int(library.bind("ggml_backend_dev_by_type", c_void_p, c_int)(_CPU))


def has_accelerator() -> bool:
    """Tell whether ggml has a backend that takes some operations over from the CPU's, such as BLAS."""
    library.start()
    return bool(library.bind("ggml_backend_dev_by_type", c_void_p, c_int)(_ACCELERATOR))


def backend_function(handle: int, name: str) -> int:
    """Return the address of a function that a device's backend offers, or 0 if it has none of that name."""
    find = library.bind("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    return find(_registry(handle), name.encode()) or 0


def spans_gpus(handle: int) -> bool:
    """Tell whether a device stands for several GPUs, among which each tensor is split."""
    return _type(handle) == _META


def buffer_type(name: str, gpus: Sequence[Device]) -> int:
    """Return the `ggml_backend_buffer_type_t` of the CPU, or of the GPU with this id."""
    handles = {"CPU": cpu_handle()} | {gpu.id.upper(): gpu.handle for gpu in gpus}
    if name.upper() not in handles:
        known = ", ".join(["CPU", *(gpu.id for gpu in gpus)])
        raise ModelError(f"override_tensor names the device {name}, but those in use are {known}.")
    return int(library.bind("ggml_backend_dev_buffer_type", c_void_p, c_void_p)(handles[name.upper()]))


def split_mode(settings: Settings, gpus: Sequence[Device]) -> str:
    """Return how a model is split among these GPUs. Few backends can split by rows, and the others use layers."""
    can_split_rows = all(backend_function(gpu.handle, "ggml_backend_split_buffer_type") for gpu in gpus)
    if settings.split_mode == "tensor" or (settings.split_mode == "row" and can_split_rows):
        return settings.split_mode
    return "layer"


def describe(handle: int) -> Device:
    """Describe a device, with the memory that it has free now."""
    bind, free, total = library.bind, c_size_t(), c_size_t()
    memory = bind("ggml_backend_dev_memory", None, c_void_p, POINTER(c_size_t), POINTER(c_size_t))
    memory(handle, byref(free), byref(total))
    kind = _kind(bind("ggml_backend_reg_name", c_char_p, c_void_p)(_registry(handle)).decode())
    name = bind("ggml_backend_dev_description", c_char_p, c_void_p)(handle).decode(errors="replace")
    device_type = _type(handle)
    is_gpu, uses_ram = device_type in (_GPU, _INTEGRATED_GPU), device_type != _GPU or kind == "metal"
    return Device(
        handle,
        kind,
        name.strip(),
        is_gpu=is_gpu,
        uses_ram=uses_ram,
        free_bytes=free.value,
        total_bytes=total.value,
        id=bind("ggml_backend_dev_name", c_char_p, c_void_p)(handle).decode(),
    )


def _registry(handle: int) -> int:
    return int(library.bind("ggml_backend_dev_backend_reg", c_void_p, c_void_p)(handle) or 0)


def _type(handle: int) -> int:
    return int(library.bind("ggml_backend_dev_type", c_int, c_void_p)(handle))


def _kind(name: str) -> str:
    return _KINDS.get(name.lower(), name.lower())


def choose(settings: Settings, devices: list[Device] | None = None) -> list[Device]:
    """Return the GPUs to use of those found. They are of one kind, since two backends may drive the same card."""
    if (settings.accelerator or "").strip().lower() == "cpu":
        return []  # Merely asking a GPU for its free memory makes its driver take some.
    devices = devices or find_all()
    gpus = _first_available(settings.accelerator or "auto", [device for device in devices if device.is_gpu])
    if not gpus or (settings.gpu_layers == 0 and not settings.op_offload):
        return []
    if settings.gpus:
        gpus = [_nth(gpus, index, "gpus") for index in dict.fromkeys(settings.gpus)]
    else:  # An integrated GPU would only slow a discrete one down.
        gpus = [gpu for gpu in gpus if not gpu.uses_ram] or gpus
    main = _nth(gpus, settings.main_gpu or 0, "main_gpu")
    if any(settings.tensor_split[len(gpus) :]):
        raise ModelError(
            f"tensor_split has {len(settings.tensor_split)} shares for {len(gpus)} GPUs. Give one for each."
        )
    return [main] if settings.split_mode == "none" else gpus


def _first_available(accelerators: str, gpus: list[Device]) -> list[Device]:
    """Return the GPUs of the first available kind in a comma-separated list. Warn if that is a fallback."""
    wanted = [name.strip() for name in accelerators.split(",")]
    kinds = [*dict.fromkeys(gpu.kind for gpu in gpus), "cpu"]
    kind = next(filter(None, (_matching_kind(gpus, name) for name in wanted)), None)
    problem = f"This build of llama.cpp finds no {wanted[0]} device"
    remedy = "`corral doctor` to see how to build for a GPU"
    if kind is None:
        raise ModelError(f"{problem}. Set accelerator to {' or '.join(kinds)}, or run {remedy}.")
    if not _matching_kind(gpus, wanted[0]):
        log.warning("%s, so %s is used. Run %s.", problem, kind, remedy)
    return [gpu for gpu in gpus if gpu.kind == kind]


def _matching_kind(gpus: list[Device], accelerator: str) -> str | None:
    """Return the available kind of device that an accelerator name stands for. `auto` prefers discrete GPUs."""
    kinds = [gpu.kind for gpu in sorted(gpus, key=lambda gpu: gpu.uses_ram)] + ["cpu"]
    name = _kind(accelerator)
    # KoboldCpp's usecuda covers ROCm too.
    candidates = {"auto": kinds, "cuda": ["cuda", "rocm"]}.get(name, [name])
    return next((kind for kind in candidates if kind in kinds), None)


def _nth(gpus: list[Device], index: int, setting: str) -> Device:
    if index >= len(gpus):
        raise ModelError(f"{setting} names GPU {index}, but the GPUs are 0 to {len(gpus) - 1}.")
    return gpus[index]
