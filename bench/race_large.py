"""Times Corral and llama-server at the sizes that a GPU serves: a large vocabulary, long prompts and many clients.

With a GPU, every workload runs on the `dense-8b` and `hybrid-9b` stand-ins. Without one, those that time the server
itself run on `bare`. Run nothing else meanwhile.

No workload has a schema, because random weights never pick a legal token, which is unfairly slow for llama-server.
"""

import argparse
import random
import shlex
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench import standins
from bench.server import SAMPLED, Server, user
from bench.workloads import ask_about_document, prose, run_agents, wall_seconds
from corral.config.model import Settings
from corral.llama import devices
from corral.runtime.machine import usable_cores

PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "ignore_eos": True}
PEER_FLAGS = {"Defaults": "", "Tuned": "-np 48 -kvu --cache-ram 0 -c {context}"}


def solo(server: Server, rng: random.Random) -> float:
    """ms per token, one chat"""
    return 1000 * server.chat([user(prose(rng, 25))], max_tokens=192, seed=1, **SAMPLED).seconds_per_token


def deep(server: Server, rng: random.Random) -> float:
    """ms per token, after 10,000 words"""
    return 1000 * server.chat([user(prose(rng, 10000))], max_tokens=128, seed=1, **SAMPLED).seconds_per_token


def cold(server: Server, rng: random.Random) -> float:
    """s to the first token of a new 5,000-word prompt"""
    return server.chat([user(prose(rng, 5000))], max_tokens=2, **SAMPLED).first_token_seconds


def crowd(server: Server, rng: random.Random, clients: int, sampling: dict[str, Any]) -> float:
    """Time this many unrelated chats at once."""
    asks = [[user(f"{rng.random()} {prose(rng, 60)}")] for _ in range(clients)]
    return wall_seconds(lambda ask: server.chat(ask, max_tokens=96, seed=1, **sampling), asks, clients)


def crowd4(server: Server, rng: random.Random) -> float:
    """s for 4 unrelated chats at once"""
    return crowd(server, rng, 4, SAMPLED)


def crowd48(server: Server, rng: random.Random) -> float:
    """s for 48 unrelated chats at once"""
    return crowd(server, rng, 48, SAMPLED)


def plain16(server: Server, rng: random.Random) -> float:
    """s for 16 chats at once that sample from the whole vocabulary, as OpenAI does"""
    return crowd(server, rng, 16, PLAIN)


def team(server: Server, rng: random.Random) -> float:
    """s for 16 questions at once about one 4,000-word document"""
    return ask_about_document(server, rng, questions=16, document_words=4000, max_tokens=48)


def agents(server: Server, rng: random.Random) -> float:
    """s for 8 agents of 4 turns, 4 at a time, under one 4,000-word system prompt"""
    rules, results = prose(rng, 4000), [[prose(rng, 200) for _ in range(4)] for _ in range(8)]
    return run_agents(server, rules, results, at_once=4, max_tokens=32)


WORKLOADS = {one.__name__: one for one in (solo, deep, cold, crowd4, crowd48, plain16, team, agents)}
WITHOUT_GPU = ("solo", "crowd48", "plain16")
FIGURES = {"start": "s from the command to the first reply"} | {
    name: one.__doc__ for name, one in WORKLOADS.items()
}


def commands(peer: Path, context: int) -> dict[str, str]:
    """Return the command of each server. Corral gets no flags."""
    llama = f"{shlex.quote(str(peer))} -m {{model}} --port {{port}} -t {usable_cores()}"
    peers = {name: f"{llama} {flags.format(context=context)}" for name, flags in PEER_FLAGS.items()}
    return {"Corral": f"{shlex.quote(sys.executable)} -m corral serve {{model}} --port {{port}}", **peers}


def measure(command: str, model: Path, workloads: list[str], seed: int) -> dict[str, float]:
    """Start a server with an empty CORRAL_HOME, and run each workload on it once."""
    with tempfile.TemporaryDirectory() as home:
        server, started = Server(command, model, home, embeds=False), time.perf_counter()
        try:
            server.start()
            figures = {"start": time.perf_counter() - started}
            return figures | {
                name: WORKLOADS[name](server, random.Random(f"{name}{seed}")) for name in workloads
            }
        finally:
            server.stop()


def race(servers: dict[str, str], model: Path, workloads: list[str], seeds: range) -> None:
    """Print a table of each server's median figures. The servers alternate, so that drift affects them alike."""
    rounds = [
        {name: measure(command, model, workloads, seed) for name, command in servers.items()}
        for seed in seeds
    ]
    print(f"\n| `{model.stem}` | Figure | {' | '.join(servers)} | Against defaults | Against tuned |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for workload in ("start", *workloads):
        ours, *peers = (statistics.median(figures[name][workload] for figures in rounds) for name in servers)
        cells = " | ".join(f"{cell:.2f}" for cell in (ours, *peers, *(peer / ours for peer in peers)))
        print(f"| `{workload}` | {FIGURES[workload]} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--models", nargs="+", choices=standins.STAND_INS)
    parser.add_argument(
        "--folder", type=Path, default=Path(".peer/standins"), help="Keep the stand-ins here."
    )
    parser.add_argument("--vocab", type=Path, default=standins.VOCAB)
    parser.add_argument("--peer", type=Path, default=Path(".peer/bin/llama-server"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="Pick other prompts.")
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)}")

    has_gpu = bool(devices.choose(Settings()))
    workloads = args.workloads or list(WORKLOADS if has_gpu else WITHOUT_GPU)
    # The tuned server keeps a copy of a shared document for each of `team`'s clients.
    servers = commands(args.peer, context=163840 if {"team", "agents"} & {*workloads} else 40960)
    for name in args.models or (["dense-8b", "hybrid-9b"] if has_gpu else ["bare"]):
        model = standins.write(name, args.folder, args.vocab)
        race(servers, model, workloads, range(args.seed, args.seed + args.rounds))


if __name__ == "__main__":
    main()
