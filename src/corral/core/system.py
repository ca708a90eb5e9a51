"""All that differs between Linux, macOS and Windows. No other module asks which of them it runs on."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_LINUX_DEVICES, _LINUX_PCI_DEVICES = Path("/sys/devices"), Path("/sys/bus/pci/devices")

if sys.platform == "win32":
    HANGUP = signal.SIGBREAK
    IMPORTED_LIBRARIES: tuple[str, ...] = ("ggml", "ggml-base")
else:
    HANGUP = signal.SIGHUP
    """The signal that a process gets when its terminal is closed."""
    IMPORTED_LIBRARIES: tuple[str, ...] = ()
    """The libraries whose symbols cannot be looked up through libllama, although it links them."""

LARGEST_STACK_BYTES = 2**28 - 2**16
"""The largest stack that a thread can have on every system. CPython refuses 256 MiB on Windows."""


def performance_cores() -> int:
    """Count the physical cores that this process may use, without a hybrid chip's efficiency cores.

    Threads meet at every operation, so the slowest sets the pace. That is also why hyperthreads do not count.
    """
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "linux":
        allowed = os.sched_getaffinity(0)
        return _linux_performance_cores(allowed) or min(physical, len(allowed))
    elif sys.platform == "darwin":  # noqa: RET505 (mypy needs the chain, to skip the other systems' branches)
        cores, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        name = b"hw.perflevel0.physicalcpu"
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(cores), ctypes.byref(size), None, ctypes.c_size_t())
        return cores.value or physical
    elif sys.platform == "win32":
        describe_cores, size = ctypes.windll.kernel32.GetLogicalProcessorInformationEx, ctypes.c_ulong()
        describe_cores(0, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        is_read = describe_cores(0, records, ctypes.byref(size))
        return _windows_performance_cores(records.raw) if is_read else physical
    else:
        return physical


def _linux_performance_cores(allowed: set[int]) -> int:
    """Count the fast physical cores among these logical CPUs. Return 0 if the kernel does not describe them."""

    def read(cpu: int, name: str) -> str:
        return (_LINUX_DEVICES / f"system/cpu/cpu{cpu}" / name).read_text()

    with suppress(OSError, ValueError):  # Arm rates each core.
        capacities = {cpu: int(read(cpu, "cpu_capacity")) for cpu in allowed}
        allowed = {cpu for cpu in allowed if 2 * capacities[cpu] > max(capacities.values())}
    with suppress(OSError, ValueError):  # Intel lists its performance cores, as in 0-7,12.
        spans = [span.split("-") for span in (_LINUX_DEVICES / "cpu_core/cpus").read_text().split(",")]
        allowed = {
            cpu for cpu in allowed for span in spans if int(span[0]) <= cpu <= int(span[-1])
        } or allowed
    with suppress(OSError):
        return len({read(cpu, "topology/thread_siblings_list") for cpu in allowed})
    return 0


def _windows_performance_cores(records: bytes) -> int:
    """Count the `SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX` records of cores that have the highest `EfficiencyClass`."""
    classes = []
    while records:
        classes.append(records[9])
        records = records[int.from_bytes(records[4:8], "little") :]
    return classes.count(max(classes))


def gpu_vendors() -> set[int]:
    """Return the PCI vendor ids of the machine's graphics cards, which only Linux tells without a driver."""
    with suppress(OSError):
        devices = _LINUX_PCI_DEVICES.iterdir()
        cards = (device for device in devices if (device / "class").read_text().startswith("0x03"))
        return {int((card / "vendor").read_text(), 16) for card in cards}
    return set()


def start_python(arguments: Sequence[str], env: dict[str, str], **options: Any) -> "subprocess.Popen[bytes]":
    """Start this Python in a process group of its own, which Ctrl-C does not reach."""
    executable = sys.executable
    if sys.platform == "win32":
        # A virtual environment's python.exe only launches the real one, whose id and memory are the ones that matter.
        executable, env = (
            getattr(sys, "_base_executable", executable),
            env | {"__PYVENV_LAUNCHER__": executable},
        )
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    return subprocess.Popen([executable, *arguments], env=env, start_new_session=True, **options)


def after_fork(callback: Callable[[], None]) -> None:
    """Have `callback` called in the child of each fork. Windows has no fork."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=callback)


def raise_descriptor_limit() -> int:
    """Raise the limit on open files and sockets as far as is allowed, and return it. Windows has no such limit."""
    if sys.platform == "win32":
        return sys.maxsize
    else:  # noqa: RET505 (as above)
        import resource

        soft, hard = (
            limit % 2**64 for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
        )  # No limit is -1.
        # macOS reports no hard limit, but refuses more than its OPEN_MAX.
        wanted = min(hard, 10_240 if sys.platform == "darwin" else 2**16)
        if soft < wanted:
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
            )
        return max(soft, wanted)


def end_group(pid: int) -> None:
    """Kill all that is left of the process group that `start_python` made. Windows cannot kill a group."""
    if sys.platform != "win32":
        with suppress(OSError):  # Nothing is left.
            os.killpg(pid, signal.SIGKILL)


def disk_bytes(process: psutil.Process) -> int:
    """Return how many bytes a process has read from disk and written to it. macOS counts only the pages read in."""
    if sys.platform == "darwin":
        return int(process.memory_info().pageins) * os.sysconf("SC_PAGESIZE")
    else:  # noqa: RET505 (as above)
        counters = process.io_counters()
        return counters.read_bytes + counters.write_bytes


def keep_owner(descriptor: int, like: Path) -> None:
    """Under sudo, give an open file the owner of another file or folder."""
    if sys.platform != "win32" and os.geteuid() == 0:
        owner = like.stat()
        os.fchown(descriptor, owner.st_uid, owner.st_gid)
