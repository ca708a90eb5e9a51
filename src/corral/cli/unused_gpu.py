"""Notices a graphics card that this build of llama.cpp cannot use, for `corral serve` and `corral doctor`."""

import shutil

from corral.core import system

# For each maker of discrete cards: its PCI id, its driver's tool, and how to build for it.
_MAKERS = {
    "NVIDIA": (0x10DE, "nvidia-smi", "the CUDA toolkit", "-DGGML_CUDA=ON"),
    "AMD": (0x1002, "rocminfo", "the Vulkan SDK", "-DGGML_VULKAN=ON"),
}


def advice() -> tuple[str, str] | None:
    """Return the problem and its remedy for a build that finds no GPU, or None if the machine has none."""
    vendors = system.gpu_vendors()
    for maker, (vendor, tool, toolkit, flag) in _MAKERS.items():
        has_driver = bool(shutil.which(tool))
        if has_driver or vendor in vendors:
            driver = f"Check that `{tool}` lists it" if has_driver else "Check that its driver is installed"
            return (
                f"This machine has an {maker} GPU, but this build of llama.cpp cannot use it",
                f"{driver}. Then install {toolkit}, and build with `CMAKE_ARGS={flag} make install`.",
            )
    return None
