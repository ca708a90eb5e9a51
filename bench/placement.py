"""Compares Corral's placement with that of llama.cpp's own fitter, for models of real sizes on a simulated GPU.

Both are given the same card, context length and margin. It fails if Corral has fewer layers on the GPU, or as many
but with more of their experts in RAM.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import corral
from tests import simulated_gpu

_CASES = [("experts", mib, context) for mib in (3072, 8192, 12288, 16384) for context in (4096, 32768)]
_CASES += [("dense", 2560, 4096), ("dense", 4096, 32768)]


def fitted(program: Path, model: Path, context: int) -> tuple[int, int]:
    """Return how many layers llama.cpp's fitter puts on the GPU, and how many of those keep any experts in RAM."""
    command = [str(program), "--device", "SIM0", "--model", str(model), "--ctx-size", str(context)]
    flags = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    gpu_layers = int(re.findall(r"-ngl (\S+)", flags)[0])
    # The fitter also names the output layer, which has no experts.
    spilled = [layer for layer in map(int, re.findall(r"blk\\\.(\d+)", flags)) if layer < 48]
    return 49 if gpu_layers < 0 else gpu_layers, len(spilled)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fitter", type=Path, default=Path(".peer/bin/llama-fit-params"))
    parser.add_argument("--source", type=Path, default=Path(".peer/source/vendor/llama.cpp"))
    args = parser.parse_args()
    if not args.fitter.is_file():
        parser.error(
            f"{args.fitter} does not exist. Build it with `bench/build-peer .peer`, or give --fitter."
        )
    print(
        "| Model | Free MiB | Context | llama.cpp: GPU layers, with experts in RAM | Corral |\n|---|--:|--:|--:|--:|"
    )
    is_worse = False
    with tempfile.TemporaryDirectory() as scratch, corral.Engine() as engine:
        folder = Path(scratch)
        backend = simulated_gpu.build(folder, args.source / "ggml/src")
        for kind, mib, context in _CASES:
            model = simulated_gpu.write_hollow(folder / f"{kind}.gguf", experts=kind == "experts")
            os.environ.update(simulated_gpu.environment(backend, folder, mib))
            plan, theirs = engine.estimate(model, context=context), fitted(args.fitter, model, context)
            ours = plan.gpu_layers, plan.cpu_expert_layers
            print(
                f"| {kind} | {mib} | {context} | {theirs[0]}, {theirs[1]} | {ours[0]}, {ours[1]} |",
                flush=True,
            )
            is_worse |= (ours[0], -ours[1]) < (theirs[0], -theirs[1])
    return int(is_worse)


if __name__ == "__main__":
    sys.exit(main())
