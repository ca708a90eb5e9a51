"""Only the llama.cpp backend loads libllama, so the others work even where its build is broken."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "module",
    [
        "corral.engine.sampling.sampler",
        "corral.chat.output_parser",
        "corral.backends.external",
        "corral.backends.transformers",
    ],
)
def test_importing_a_module_does_not_load_libllama(module):
    code = f"import sys; sys.modules['llama_cpp'] = None; import {module}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
