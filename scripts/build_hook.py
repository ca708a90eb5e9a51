"""Compiles native/ when Hatchling builds a wheel or an editable install."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import sys_tags

KERNELS = "corral/llama/kernels"


class NativeBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        root, build = Path(self.root), Path(self.scratch.name)
        output = (root / "src" if version == "editable" else build) / KERNELS
        configure = ["cmake", "-S", root / "native", "-B", build, "-DCMAKE_BUILD_TYPE=Release"]
        if subprocess.run([*configure, f"-DOUTPUT={output.as_posix()}"]).returncode:
            # Whoever installed a compiled binding may have no compiler. `corral doctor` says what is missing.
            self.app.display_warning("No C++ compiler works here, so Corral's own kernels are left out.")
            return
        subprocess.run(["cmake", "--build", build, "--config", "Release", "--parallel"], check=True)
        if version != "editable":
            build_data["force_include"][str(output)] = KERNELS
            # The kernels do not link Python, so the wheel suits every version of it.
            build_data.update(pure_python=False, tag=f"py3-none-{next(sys_tags()).platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
