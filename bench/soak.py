"""A bounded soak test of `corral serve` on loopback, with tiny models. Run it as `python -m bench.soak`.

For the first part of the run, models are swapped, workers are killed, weights are replaced and the server runs out of
descriptors. In the steady phase that follows, two workers live long enough for a leak in them to show. The exit status
is 1 if a request was lost, a client got another's reply or a stale one, or a resource leaked.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from itertools import product
from pathlib import Path

import psutil

from bench.soaking.clients import Client, cold_logprobs
from bench.soaking.faults import DESCRIPTORS, VERSIONS, Faults, FaultSchedule, put_in_place
from bench.soaking.footprints import Footprints
from corral.core import system
from tests import tiny
from tests.observability.asking import metrics
from tests.processes import eventually, has_ended, workers_of
from tests.serving import Server, serving

MODELS = ["dense", "hybrid", "window"]
FAULT_PHASE_SHARE = 0.6
# The sizes are small, so that preemptions and evictions are common and every cache fills early.
FLAGS = "--max-loaded 2 --threads 1 --context 512 --kv-tokens 4096 --cache-ram 4MB --cache-disk 20MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--fault-every", "--kill-every", type=float, default=15, metavar="SECONDS")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        for kind in MODELS:
            for version in VERSIONS:
                tiny.write(Path(home, f"{kind}.{version}"), kind, seed=version)
        flags = ["--models-dir", home, "--prompt-cache-path", Path(home, "cache"), *FLAGS.split()]
        system.raise_descriptor_limit()
        with serving(*flags, command_prefix=["prlimit", f"--nofile={DESCRIPTORS}"]) as server:
            faults = asyncio.run(soak(server, Path(home), arguments))
            faults += stop(server)
    for fault, count in Counter(faults).most_common(20):
        print(f"FAULT ({count}x): {fault}")
    print("Failed." if faults else "Passed.")
    sys.exit(1 if faults else 0)


async def soak(server: Server, folder: Path, arguments: argparse.Namespace) -> list[str]:
    """Run the clients against the server, and return a description of each fault."""
    logprobs = {}
    for model, version in product(MODELS, reversed(VERSIONS)):
        put_in_place(folder, model, version)
        await asyncio.sleep(0.2)
        logprobs[model, version] = cold_logprobs(server.http, model)
    before, seconds = metrics(server), 60 * arguments.minutes
    started = time.monotonic()
    schedule = FaultSchedule(MODELS, steady_from=started + FAULT_PHASE_SHARE * seconds, end=started + seconds)
    clients = [
        Client(server.url, random.Random(f"{arguments.seed} {index}"), schedule, logprobs)
        for index in range(arguments.clients)
    ]
    footprints = Footprints(server.process.pid)
    await asyncio.gather(
        Faults(server, folder, schedule, random.Random(arguments.seed)).cause(arguments.fault_every),
        footprints.follow(schedule.end),
        *(client.run() for client in clients),
    )
    outcomes = sum((client.outcomes for client in clients), Counter())
    print(f"{outcomes.total()} requests from {len(clients)} clients:", dict(outcomes))
    print(f"The longest took {max(client.longest_seconds for client in clients):.1f} s.")
    print(f"There were {len(schedule.kills)} kills and {len(schedule.replacements)} replacements of weights.")
    faults = [fault for client in clients for fault in client.faults]
    faults += [
        f"No request was {kind}."
        for kind in ("answered", "cancelled", "killed", "turned away")
        if not outcomes[kind]
    ]
    faults += audit(server, before, outcomes, schedule)
    return faults + footprints.faults(started, schedule.steady_from, schedule.end)


def audit(
    server: Server, before: dict[str, float], outcomes: Counter[str], schedule: FaultSchedule
) -> list[str]:
    """Check the server's metrics and log against what its clients saw, and return the faults."""

    def total(start: str) -> int:
        now = metrics(server)
        names = [
            name for name in now if name.startswith(start) and not ("/corral/" in name or "/metrics" in name)
        ]
        return int(sum(now[name] - before.get(name, 0) for name in names))

    faults = []
    if not eventually(lambda: not total("corral_requests_running") + total("corral_requests_waiting")):
        faults.append("Requests are still running or waiting, and no client is.")
    ended, crashes = total("corral_requests_total"), total("corral_worker_crashes")
    print(f"The server counted {ended} requests, {total('corral_model_loads')} loads and {crashes} crashes.")
    # A request that was abandoned at once may never have been sent, and one that was turned away never read.
    if not outcomes.total() - outcomes["abandoned"] - outcomes["turned away"] <= ended <= outcomes.total():
        faults.append(f"The server counted {ended} requests, and its clients {outcomes.total()}.")
    crashes -= sum("its parent failed with OSError(24" in line for line in server.log)
    if crashes > len(schedule.kills):
        faults.append(f"{crashes} workers died, and only {len(schedule.kills)} were killed.")
    return faults + [line.strip() for line in server.log if "Traceback" in line or "is ignored" in line]


def stop(server: Server) -> list[str]:
    """Send the server SIGTERM, and return the faults in how it and its workers ended."""
    workers: list[psutil.Process] = workers_of(server.process.pid)
    server.process.terminate()
    if status := server.process.wait(120):
        return [f"After SIGTERM the server exited with {status}."]
    return [] if all(map(has_ended, workers)) else ["A worker outlived the server."]


if __name__ == "__main__":
    main()
