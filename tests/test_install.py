"""`make install` builds for the GPU that is there, and a build that cannot use the GPU says so."""

import pytest

from corral.cli import unused_gpu
from corral.core import system
from scripts import install

NVIDIA = {"nvidia-smi": "8.9\n12.0\n8.9"}
VULKAN = {"glslc": "", "vulkaninfo": "deviceType = PHYSICAL_DEVICE_TYPE_DISCRETE_GPU"}
CUDA_FLAGS = "-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=120;89"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A function that makes these programs, which print the given texts, the only ones on the path."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_PATH", str(tmp_path / "cuda"))
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    monkeypatch.setattr(install, "VENV", tmp_path)
    monkeypatch.setattr(install, "LOG", tmp_path / "install.log")
    monkeypatch.setattr(system, "_LINUX_PCI_DEVICES", tmp_path / "pci")

    def machine(programs):
        for name, text in programs.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{text}'\n")
            (tmp_path / name).chmod(0o755)

    return machine


@pytest.mark.parametrize(
    ("programs", "flags"),
    [
        ({"nvcc": "", "glslc": ""}, ""),
        (NVIDIA, ""),
        (NVIDIA | VULKAN | {"nvcc": ""}, CUDA_FLAGS),
        (NVIDIA | {"cuda/bin/nvcc": ""}, CUDA_FLAGS + " -DCMAKE_CUDA_COMPILER={}/cuda/bin/nvcc"),
        (NVIDIA | VULKAN, "-DGGML_VULKAN=ON"),
        (VULKAN | {"vulkaninfo": "deviceType = PHYSICAL_DEVICE_TYPE_CPU"}, ""),
    ],
)
def test_a_card_and_its_toolkit_choose_the_flags(machine, tmp_path, programs, flags):
    machine(programs)
    assert install.gpu_flags() == flags.format(tmp_path)


def test_flags_that_were_given_outlast_the_search_for_a_gpu(machine, monkeypatch):
    monkeypatch.setattr(install, "binding_wheel", lambda flags: flags)
    assert install.choose_binding() == ""
    machine(VULKAN)
    assert install.choose_binding() == "-DGGML_VULKAN=ON"
    for given in ("-DGGML_HIP=ON", ""):
        monkeypatch.setenv("CMAKE_ARGS", given)
        assert install.choose_binding() == given
        monkeypatch.delenv("CMAKE_ARGS")
        assert install.choose_binding() == given


def test_a_gpu_build_that_fails_falls_back_to_the_cpu_once(machine, monkeypatch, capsys):
    def binding_wheel(flags):
        install.run("Compiling", ["/bin/sh", "-c", "exit 1" if flags else "exit 0"])
        return flags

    machine(VULKAN)
    monkeypatch.setattr(install, "binding_wheel", binding_wheel)
    assert install.choose_binding() == install.choose_binding() == ""
    assert capsys.readouterr().err.count("gpu-build.log says why. Building for the CPU instead.") == 1


def test_a_card_is_noticed_by_its_driver_or_on_the_bus(machine, tmp_path):
    def plug(address, kind, vendor):
        (tmp_path / "pci" / address).mkdir(parents=True)
        (tmp_path / "pci" / address / "class").write_text(kind)
        (tmp_path / "pci" / address / "vendor").write_text(vendor)

    plug("integrated", "0x030000\n", "0x8086\n")
    plug("sound", "0x040300\n", "0x1002\n")
    assert unused_gpu.advice() is None
    plug("card", "0x030000\n", "0x1002\n")
    assert "-DGGML_VULKAN=ON" in unused_gpu.advice()[1]
    machine(NVIDIA)
    assert "-DGGML_CUDA=ON" in unused_gpu.advice()[1]
