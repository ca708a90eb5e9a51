"""The kernels on random problems: under the sanitizers, and under an emulator of 64-bit Arm."""

import os
import platform
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

from corral.llama import native
from tests.kernels import F16, Q4_0, Q8_0, random_attention

NATIVE = Path(__file__).parents[2] / "native"
SOURCES = [Path(__file__).with_name("run_kernels.cpp"), *NATIVE.glob("*/*.cpp")]
EXAMPLES = int(os.environ.get("FUZZ", 40))


def serialized(case, threads):
    """Write a problem as run_kernels.cpp reads it."""
    is_latent, formats = isinstance(case.values, int), [F16, Q8_0, Q4_0]
    slices, tokens, heads, key_size = case.queries.shape
    columns = len(case.keys) if case.cells is None else case.cells.shape[1]
    value_size = case.values if is_latent else case.values.shape[-1]
    sizes = [threads, slices, tokens, heads, case.keys.shape[1], columns, key_size, value_size]
    sizes += [formats.index(case.key_type), formats.index(case.value_type), case.soft_cap]
    arrays = [
        np.int32(sizes),
        case.queries,
        gguf.quantize(case.keys, case.key_type),
        None if is_latent else gguf.quantize(case.values, case.value_type),
        None if case.mask is None else np.float16(case.mask),
        None if case.cells is None else np.int32(case.cells),
        case.sinks,
    ]
    parts = [b"" if array is None else array.tobytes() for array in arrays]
    return b"".join(np.int64(len(part)).tobytes() + part for part in parts)


def assert_agrees_with_float64(folder, compiler, instruction_set, emulator=()):
    flags = [
        "-std=c++17",
        "-O1",
        "-ffp-contract=off",
        "-pthread",
        f'-DSIMD_HEADER="simd/{instruction_set}.h"',
    ]
    subprocess.run([*compiler, *flags, "-I", NATIVE, *SOURCES, "-o", folder / "run"], check=True)
    cases = [random_attention(2000 + seed) for seed in range(EXAMPLES)]
    problems = b"".join(serialized(case, threads=1 + index % 6) for index, case in enumerate(cases))
    ended = subprocess.run([*emulator, folder / "run"], input=problems, capture_output=True)
    assert (ended.returncode, ended.stderr.decode()) == (0, "")
    exact = np.concatenate([case.in_float64().ravel() for case in cases])
    np.testing.assert_allclose(np.frombuffer(ended.stdout, np.float32), exact, atol=5e-5, rtol=0)


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_the_sanitizers_find_nothing(tmp_path, sanitizer):
    compiler = ["c++", "-march=native", f"-fsanitize={sanitizer}"]
    # GCC then checks each access through a call. Inlining those in the unrolled kernels takes it minutes.
    compiler += ["--param", "asan-instrumentation-with-call-threshold=0"]
    assert_agrees_with_float64(tmp_path, compiler, native.instruction_sets()[0])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="An Arm processor runs that form itself.")
def test_the_neon_form_is_right(tmp_path):
    assert_agrees_with_float64(tmp_path, ["aarch64-linux-gnu-g++", "-static"], "neon", ["qemu-aarch64"])
