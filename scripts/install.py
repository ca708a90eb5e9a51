"""Sets up .venv with Corral and the dependency groups named as arguments; `extras` stands for all of those.

It does nothing when that is done. It runs before anything is installed, so it uses the standard library alone.
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 (this is what tells the user)
    sys.exit("Corral needs Python 3.11 or newer: install it, then run make again with PYTHON=python3.11.")

import tomllib  # Only now, since it is new in 3.11.

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
BIN = Path(sysconfig.get_path("scripts", "venv", {"base": str(VENV)}))
PIP = [str(BIN / "python"), "-m", "pip"]
LOG = VENV / "install.log"
PROJECT = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
BINDING = re.findall(r'"(llama-cpp-python==[^"]+)"', PROJECT)[0]
EXTRAS = tomllib.loads(PROJECT)["project"]["optional-dependencies"]
SKIP_COMMON = ROOT / "scripts/skip-common.cmake"
LEAN_FLAGS = "-DMTMD_VIDEO=OFF"

# What pip's output may hold, and what the user should then do.
REMEDIES = {
    "No space left on device": "The disk is full: free some space and run make again.",
    "Killed signal": "The compiler ran out of memory: run make again with CMAKE_BUILD_PARALLEL_LEVEL=1.",
    "CMake Error": "llama.cpp could not be configured: check CMAKE_ARGS and your GPU toolkit against {log}.",
    "No matching distribution|Could not install|Max retries|timed out|Connection broken": (
        "A download failed: check your network and pip's proxy settings, then run make again (details: {log})."
    ),
}


class BuildError(Exception):
    """A step failed. The message says why, in one sentence."""


def run(doing: str, command: list[str], env: dict[str, str] | None = None) -> None:
    """Show that a slow command is working, and say in one sentence why it failed."""
    start, shown = time.monotonic(), -60.0
    with (
        LOG.open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=env, cwd=ROOT) as process,
    ):
        while process.poll() is None:
            seconds = time.monotonic() - start
            files = re.findall(r"\[(\d+/\d+| *\d+%)\] ", LOG.read_text(errors="replace"))
            line = f"{doing}: {seconds // 60:.0f}:{int(seconds) % 60:02}" + (
                f" [{files[-1]}]" if files else ""
            )
            if sys.stderr.isatty():
                print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
            elif seconds - shown >= 30:
                print(line, file=sys.stderr, flush=True)
                shown = seconds
            time.sleep(0.25)
    print("\r\x1b[K" * sys.stderr.isatty(), end="", file=sys.stderr)
    if process.returncode:
        output = LOG.read_text(errors="replace")
        remedies = (remedy for sign, remedy in REMEDIES.items() if re.search(sign, output))
        raise BuildError(next(remedies, doing + " failed: the end of {log} says why.").format(log=LOG))
    print(f"{doing}: done in {time.monotonic() - start:.0f} s", file=sys.stderr)


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def cpu_features() -> str:
    """The binding is compiled for this very processor."""
    info = Path("/proc/cpuinfo")
    lines = re.findall(r"^(?:flags|Features)\b.*", info.read_text(), re.MULTILINE) if info.exists() else []
    return platform.machine() + "".join(lines[:1])


def binding_wheel(cmake_args: str) -> Path:
    """Compiled once for each set of flags, and kept for every checkout on this machine."""
    key = digest(
        BINDING, LEAN_FLAGS, SKIP_COMMON.read_text(), cmake_args, cpu_features(), *platform.libc_ver()
    )
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "corral-build" / key
    if not any(folder.glob("*.whl")):
        compilers = (
            [os.environ["CXX"].split()[0]] if os.environ.get("CXX") else ["c++", "g++", "clang++", "cl"]
        )
        if not any(map(shutil.which, compilers)):
            sys.exit(
                "llama.cpp needs a C++ compiler: install one (`apt install build-essential`, "
                "`dnf install gcc-c++` or `xcode-select --install`) and run make again."
            )
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            compile_binding(cmake_args, Path(scratch))
            wheel = next(Path(scratch).glob("*.whl"))
            wheel.replace(folder / wheel.name)
    return next(folder.glob("*.whl"))


def compile_binding(cmake_args: str, folder: Path) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    env = {"CMAKE_BUILD_PARALLEL_LEVEL": str(cores), **os.environ, "CMAKE_ARGS": f"{LEAN_FLAGS} {cmake_args}"}
    # Not in CMAKE_ARGS, which is split at spaces. pip's cache is off because it does not know about the flags.
    hook = f"-Ccmake.define.CMAKE_PROJECT_llama.cpp_INCLUDE={SKIP_COMMON}"
    command = [*PIP, "wheel", "-v", "--no-deps", "--no-cache-dir", hook, "-w", str(folder), BINDING]
    run(
        f"Compiling llama.cpp on {env['CMAKE_BUILD_PARALLEL_LEVEL']} cores (once, a few minutes)",
        command,
        env,
    )


def once(name: str, state: str, doing: str, arguments: list[str]) -> None:
    stamp = VENV / f"{name}.installed"
    if not (stamp.exists() and stamp.read_text() == state):
        run(doing, [*PIP, "install", *arguments])
        stamp.write_text(state)


def output_of(*command: str) -> str:
    """Return what a program prints, or nothing if it is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def gpu_flags() -> str:
    """Return the flags that build for this machine's card, if there is one and its toolkit is installed."""
    cards = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    architectures = sorted({major + minor for major, minor in re.findall(r"(\d+)\.(\d)", cards)})
    toolkit = os.environ.get("CUDA_PATH") or os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    cuda = f"-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES={';'.join(architectures)}"
    if architectures and shutil.which("nvcc"):
        return cuda
    if architectures and (compiler := shutil.which("nvcc", path=Path(toolkit, "bin"))):
        return f"{cuda} -DCMAKE_CUDA_COMPILER={compiler}"
    # An integrated GPU shares the CPU's memory, and is often the slower of the two.
    if shutil.which("glslc") and "DISCRETE_GPU" in output_of("vulkaninfo", "--summary"):
        return "-DGGML_VULKAN=ON"
    return ""


def choose_binding() -> Path:
    """Return the binding's wheel for the flags that are or were given, or else for the GPU that is found."""
    # The flags are remembered, so that a plain `make serve` does not replace a build that was asked for.
    flags, stay_on_cpu = VENV / "cmake-args", VENV / "stay-on-cpu"
    cmake_args = os.environ.get("CMAKE_ARGS", flags.read_text() if flags.exists() else "")
    if os.environ.get("CMAKE_ARGS") == "":
        stay_on_cpu.touch()
    if not (cmake_args or stay_on_cpu.exists()) and (found := gpu_flags()):
        print(f"Building for this machine's GPU, with {found}", file=sys.stderr)
        try:
            binding_wheel(found)
            cmake_args = found
        except BuildError:
            stay_on_cpu.touch()
            print(
                f"That failed, and {LOG.replace(VENV / 'gpu-build.log')} says why. Building for the CPU instead. "
                f"To try again: CMAKE_ARGS='{found}' make install",
                file=sys.stderr,
            )
    wheel = binding_wheel(cmake_args)
    flags.write_text(cmake_args)
    return wheel


def make_venv() -> None:
    if not any(BIN.glob("pip*")):
        made = subprocess.run([sys.executable, "-m", "venv", str(VENV)], capture_output=True)
        if made.returncode:
            sys.exit(
                "Python cannot make a virtual environment: `apt install python3-venv`, then run make again."
            )
    once("pip", "25.1", "Updating pip", ["pip>=25.1"])  # For dependency groups.


def main() -> None:
    make_venv()
    wheel = str(choose_binding())
    once("binding", wheel, "Installing llama.cpp", ["--force-reinstall", "--no-deps", wheel])
    native = [path.read_bytes().hex() for path in sorted(ROOT.glob("native/**/*.*"))]
    once("corral", digest(PROJECT, *native), "Installing Corral", ["--editable", "."])
    for group in sys.argv[1:]:
        arguments = ["--editable", f".[{','.join(EXTRAS)}]"] if group == "extras" else ["--group", group]
        once(group, digest(PROJECT), f"Installing the {group} packages", arguments)
    # pip compiles no editable package, so under PYTHONDONTWRITEBYTECODE each new worker would compile its modules.
    subprocess.run([str(BIN / "python"), "-m", "compileall", "-qq", str(ROOT / "src")])


if __name__ == "__main__":
    try:
        main()
    except BuildError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
