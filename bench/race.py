"""Times Corral and llama-server on the same work, one after the other. Run nothing else meanwhile."""

import argparse
import random
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

from bench import chart
from bench.server import Server
from bench.workloads import EMBEDDING, WORKLOADS
from corral.catalog import Catalog
from corral.runtime.machine import usable_cores

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8"
PEER_FLAGS = {"defaults": "", "one slot": "-np 1", "tuned": f"-np 8 -kvu -b 128 {NGRAM}"}


def commands(peer: Path, embeds: bool, args: argparse.Namespace) -> dict[str, str]:
    """Return the command of each server to compare: Corral first, then llama-server's defaults and tuned flags."""
    threads = usable_cores()
    corral = f"{shlex.quote(sys.executable)} -m corral serve {{model}} --port {{port}} --threads {threads}"
    llama = f"{shlex.quote(str(peer))} -m {{model}} --port {{port}} -t {threads}"
    if embeds:
        return {"Corral": corral, "defaults": f"{llama} --embeddings"}
    sizes = "" if args.own_sizes else " --context 4096 --kv-tokens 16384"
    flag_sets = list(PEER_FLAGS.items())[: 1 if args.defaults_only else None]
    return {"Corral": corral + sizes} | {name: f"{llama} -c 16384 {flags}" for name, flags in flag_sets}


def measure(command: str, model: Path, workload: str, seed: int) -> float:
    """Run a workload once, on a fresh server with an empty CORRAL_HOME, and return its figure."""
    with tempfile.TemporaryDirectory() as home:
        server = Server(command, model, home, embeds=WORKLOADS[workload] in EMBEDDING)
        try:
            server.start()
            return WORKLOADS[workload](server, random.Random(f"{workload}{seed}"))
        finally:
            server.stop()


def race(servers: dict[str, str], model: Path, workload: str, seeds: range) -> dict[str, float]:
    """Return each server's median figure. The servers alternate, so that drift affects them alike.

    After the first round, llama-server goes on only with its defaults and with the flags that did best.
    """
    figures = {name: [measure(command, model, workload, seeds[0])] for name, command in servers.items()}
    best = min((name for name in servers if name != "Corral"), key=lambda name: figures[name])
    figures = {name: figures[name] for name in ("Corral", "defaults", best)}
    for seed in seeds[1:]:
        for name, earlier in figures.items():
            earlier.append(measure(servers[name], model, workload, seed))
    return {name: statistics.median(rounds) for name, rounds in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", type=Path, default=Path(".peer/bin/llama-server"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="Pick other prompts.")
    parser.add_argument("--defaults-only", action="store_true", help="Skip llama-server's tuned flags.")
    parser.add_argument(
        "--own-sizes", action="store_true", help="Let Corral choose its context length and KV cache size."
    )
    parser.add_argument("--chart", type=Path, help="Write a chart to this SVG file.")
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)}")

    print("| Workload | Figure | Corral | Defaults | Best flags | Against defaults | Against best flags |")
    print("|---|---|--:|--:|--:|--:|--:|")
    ratios = {}
    for workload in args.workloads or WORKLOADS:
        embeds = WORKLOADS[workload] in EMBEDDING
        model = Catalog().resolve(EMBEDDER if embeds else args.model).path
        medians = race(
            commands(args.peer, embeds, args), model, workload, range(args.seed, args.seed + args.rounds)
        )
        ours, defaults, *tuned = medians.values()
        best = min([defaults, *tuned])
        ratios[workload] = (defaults / ours, best / ours)
        figures = " | ".join(f"{figure:.2f}" for figure in (ours, defaults, best, *ratios[workload]))
        print(f"| `{workload}` | {WORKLOADS[workload].__doc__} | {figures} |", flush=True)
    if args.chart:
        chart.draw(
            {name: pair for name, pair in ratios.items() if name not in ("beside", "memory")}, args.chart
        )


if __name__ == "__main__":
    main()
