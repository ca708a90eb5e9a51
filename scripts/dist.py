"""Builds wheels of the binding and of Corral in dist/, which install on other machines with no compiler.

Both hold their code for every kind of processor of this architecture, and choose among it at run time. `CMAKE_ARGS`
adds flags for llama.cpp, such as a GPU's backend.
"""

import os
import shutil
import sys

import install

DIST = install.ROOT / "dist"
# OpenMP is off because its library comes with the compiler. Corral then keeps ggml's threads alive itself.
PORTABLE_FLAGS = (
    "-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON -DGGML_OPENMP=OFF "
    "-DCMAKE_INSTALL_BINDIR=llama_cpp/lib"
)


def main() -> None:
    install.make_venv()
    binding = install.binding_wheel(f"{PORTABLE_FLAGS} {os.environ.get('CMAKE_ARGS', '')}")
    DIST.mkdir(exist_ok=True)
    shutil.copy(binding, DIST)
    install.run("Building Corral's wheel", [*install.PIP, "wheel", "--no-deps", "-w", str(DIST), "."])
    print(*sorted(DIST.glob("*.whl")), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except install.BuildError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
