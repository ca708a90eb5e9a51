"""Times Corral's attention kernel alone, beside ggml's and beside this machine's limits. Run nothing else meanwhile.

The limit of a shape is the longer of two times: reading its keys and values once, and doing its multiply-adds.
"""

import argparse
import ctypes
import itertools
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np

from corral.llama import ggml, hooks, native
from corral.runtime.machine import usable_cores
from tests.kernels import Attention, graph

ROOT = Path(__file__).resolve().parent.parent
# A model's layers together have far more KV than the processor's caches hold, and so must a measurement.
COLD_BYTES = 200 * 10**6
MAX_MULTIPLY_ADDS = 3 * 10**9


class Limits:
    """Measures what these threads can read and compute in a second."""

    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            header = f'-DSIMD_HEADER="simd/{native.instruction_sets()[0]}.h"'
            flags = ["-std=c++17", "-O3", "-march=native", "-shared", "-fPIC", f"-I{ROOT}/native", header]
            subprocess.run(["c++", *flags, ROOT / "bench/roofline.cpp", "-o", f"{folder}/a.so"], check=True)
            self._library = ctypes.CDLL(f"{folder}/a.so")
        self._parts = [np.ones(COLD_BYTES // 4 // threads, np.float32) for _ in range(threads)]
        self._pool = ThreadPoolExecutor(threads)

    def bytes_per_second(self) -> float:
        def read(part: np.ndarray) -> None:
            for _ in range(4):
                self._library.read_memory(ctypes.c_void_p(part.ctypes.data), ctypes.c_size_t(part.size))

        return 4 * COLD_BYTES / best_seconds(lambda: list(self._pool.map(read, self._parts)))

    def multiply_adds_per_second(self) -> float:
        def compute(_: object) -> None:
            self._library.multiply_add(ctypes.c_float(0.5), ctypes.c_size_t(10**9))

        return len(self._parts) * 1e9 / best_seconds(lambda: list(self._pool.map(compute, self._parts)))


def best_seconds(work: Callable[[], object], budget_seconds: float = 0.3) -> float:
    """Return the shortest time of as many runs as fit in the budget."""
    times: list[float] = []
    while sum(times) < budget_seconds:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def causal_attention(args: argparse.Namespace, queries: int, keys: int) -> Attention:
    """Make the attention of the last tokens of sequences that share all their other keys."""
    rng, own = np.random.default_rng(0), args.sequences * queries
    cache = rng.standard_normal((keys - queries + own, args.kv_heads, args.head_size), np.float32)
    cells = np.tile(np.arange(keys), (args.sequences, 1))
    cells[:, keys - queries :] += queries * np.arange(args.sequences)[:, None]
    mask = np.where(np.tri(queries, keys, keys - queries, dtype=bool), np.float16(0), np.float16("-inf"))
    kind = gguf.GGMLQuantizationType[args.cache_type.upper()]
    query = rng.standard_normal((args.sequences, queries, args.heads, args.head_size), np.float32)
    masks = np.tile(mask, (args.sequences, 1, 1))
    return Attention(query, cache, cache, masks, cells, key_type=kind, value_type=kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, nargs="+", default=[1, 4, 16, 64, 512])
    parser.add_argument("--keys", type=int, nargs="+", default=[1000, 8000, 32000])
    parser.add_argument("--sequences", type=int, default=1, help="They share all keys but the queries' own.")
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--kv-heads", type=int, default=8)
    parser.add_argument("--head-size", type=int, default=128)
    parser.add_argument("--cache-type", choices=["f16", "q8_0", "q4_0"], default="f16")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--skip-ggml", action="store_true")
    args = parser.parse_args()

    limits, hook = Limits(args.threads), hooks.Hook()
    bandwidth, rate = limits.bytes_per_second(), limits.multiply_adds_per_second()
    print(
        f"{args.threads} threads read {bandwidth / 1e9:.1f} GB and do {rate / 1e9:.1f} G multiply-adds a second.\n"
    )
    print("| Queries | Keys | Corral, ms | ggml, ms | ggml's over Corral's | Limit | Share of the limit |")
    print("|--:|--:|--:|--:|--:|---|--:|")
    for queries, keys in itertools.product(args.queries, args.keys):
        case = causal_attention(args, queries, keys)
        kv_bytes = 2 * ggml.row_bytes(case.key_type, case.keys.size)
        multiply_adds = 2 * args.heads * args.head_size * np.count_nonzero(case.mask == 0)
        layers = max(min(COLD_BYTES // kv_bytes + 1, MAX_MULTIPLY_ADDS // multiply_adds), 1)
        seconds = []
        for kernel in (hook, None)[: 2 - args.skip_ggml]:
            with graph([case] * layers, kernel, args.threads) as run:
                seconds.append(best_seconds(run) / layers)
        ours, theirs = (*seconds, np.nan)[:2]
        limit, name = max((kv_bytes / bandwidth, "memory"), (multiply_adds / rate, "arithmetic"))
        cells = f"{1000 * ours:.2f} | {1000 * theirs:.2f} | {theirs / ours:.1f} | {name} | {limit / ours:.0%}"
        print(f"| {queries} | {keys:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
