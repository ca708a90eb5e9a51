"""What differs by platform, as far as it can be tried on any one of them."""

import struct

import pytest

from corral.core import system

# Two performance cores with two threads each, and four efficiency cores.
SIBLINGS = ["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"]
INTEL = {"cpu_core/cpus": "0-2,3\n"}
ARM = {
    f"system/cpu/cpu{cpu}/cpu_capacity": size for cpu, size in enumerate([1024, 1024, 850, 850, *[400] * 4])
}


@pytest.mark.parametrize(
    ("files", "allowed", "cores"),
    [
        ({}, range(8), 6),
        (INTEL, range(8), 2),
        (ARM, range(8), 2),
        (INTEL, [0, 1, 4], 1),
        (INTEL, [4, 5, 6], 3),
    ],
)
def test_linux_counts_the_fast_physical_cores_that_are_allowed(tmp_path, monkeypatch, files, allowed, cores):
    topology = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": own for cpu, own in enumerate(SIBLINGS)}
    for name, text in (topology | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(system, "_LINUX_DEVICES", tmp_path)
    assert system._linux_performance_cores(set(allowed)) == cores


@pytest.mark.parametrize(("classes", "cores"), [([1, 1, 0, 0, 0], 2), ([0, 0, 0], 3)])
def test_windows_counts_the_cores_of_the_highest_class(classes, cores):
    records = b"".join(struct.pack("<IIBB38x", 0, 48, 1, efficiency) for efficiency in classes)
    assert system._windows_performance_cores(records) == cores
