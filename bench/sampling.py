"""Times the sampler alone, for a step of many rows of random logits, with the native kernel and without it."""

import argparse
import statistics
import time
from typing import Any

import numpy as np

from corral import Options
from corral.core.sampling import SamplingKernel
from corral.core.types import Floats
from corral.engine.sampling import Sampler
from corral.engine.tokens import as_tokens
from corral.llama.sampling import NativeSampling

UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
CASES: dict[str, dict[str, Any]] = {
    "Greedy": {"temperature": 0},
    "The defaults": {},
    "The defaults and a repeat penalty": {"repeat_penalty": 1.1},
    "Temperature only": UNFILTERED,
    "Top-p only": UNFILTERED | {"top_p": 0.9},
    "Mirostat 2, which is not in the kernel": {"mirostat": 2},
}


def seconds_per_row(options: Options, logits: Floats, kernel: SamplingKernel | None, steps: int) -> float:
    """Return the median over the steps of all the sampler's time, divided by the number of rows."""
    samplers = [Sampler(options, seed, 0, (), kernel=kernel) for seed in range(len(logits))]
    tokens, times = as_tokens(range(1000)), []
    for step in range(steps):
        rows = list(logits.copy())
        started = time.perf_counter()
        params = [sampler.prepare(tokens, step) for sampler in samplers]
        if samplers[0].kernel:
            samplers[0].kernel(params, rows)
        else:
            for sampler, one, row in zip(samplers, params, rows, strict=True):
                sampler.pick(one, row, tokens, step)
        times.append(time.perf_counter() - started)
    return statistics.median(times) / len(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--vocab", type=int, default=151936)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=7)
    args = parser.parse_args()
    if not (kernel := NativeSampling.if_built(args.threads)):
        parser.error("the native library is missing: run `make native`")

    logits = np.random.default_rng(0).normal(0, 3, (args.rows, args.vocab)).astype(np.float32)
    print("| ms per row | With the kernel | Without it |\n|---|--:|--:|")
    for name, options in CASES.items():
        seconds = (seconds_per_row(Options(**options), logits, one, args.steps) for one in (kernel, None))
        print(f"| {name} | {' | '.join(f'{1000 * one:.3f}' for one in seconds)} |", flush=True)


if __name__ == "__main__":
    main()
