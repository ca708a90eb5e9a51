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
        sys.exit(next(remedies, doing + " failed: the end of {log} says why.").format(log=LOG))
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


def main() -> None:
    if not any(BIN.glob("pip*")):
        made = subprocess.run([sys.executable, "-m", "venv", str(VENV)], capture_output=True)
        if made.returncode:
            sys.exit(
                "Python cannot make a virtual environment: `apt install python3-venv`, then run make again."
            )
    once("pip", "25.1", "Updating pip", ["pip>=25.1"])  # For dependency groups.
    # Remembered, so that a plain `make serve` does not replace a GPU build.
    flags = VENV / "cmake-args"
    cmake_args = os.environ.get("CMAKE_ARGS", flags.read_text() if flags.exists() else "")
    wheel = str(binding_wheel(cmake_args))
    flags.write_text(cmake_args)
    once("binding", wheel, "Installing llama.cpp", ["--force-reinstall", "--no-deps", wheel])
    native = [path.read_bytes().hex() for path in sorted(ROOT.glob("native/**/*.*"))]
    once("corral", digest(PROJECT, *native), "Installing Corral", ["--editable", "."])
    for group in sys.argv[1:]:
        arguments = ["--editable", f".[{','.join(EXTRAS)}]"] if group == "extras" else ["--group", group]
        once(group, digest(PROJECT), f"Installing the {group} packages", arguments)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
