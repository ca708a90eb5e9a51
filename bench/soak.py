"""A bounded soak of `corral serve` on loopback, with tiny models. Run it as `python -m bench.soak`.

Models are swapped and workers killed for the first part of the run. In the calm that follows, two workers live long
enough for a leak in them to show. The exit status is 1 if anything was lost, crossed or leaked.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from bench.soaking.clients import Client, Weather, cold_scores
from bench.soaking.footprints import Footprints
from tests import tiny
from tests.monitoring.asking import metrics
from tests.processes import eventually, has_ended, workers_of
from tests.serving import Server, serving

MODELS = ["dense", "hybrid", "window"]
STORMY_SHARE = 0.6
# Small, so that pauses and evictions are common and every cache is full early.
FLAGS = "--max-loaded 2 --threads 1 --context 512 --kv-tokens 4096 --cache-ram 4MB --cache-disk 20MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--kill-every", type=float, default=45, metavar="SECONDS")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        for kind in MODELS:
            tiny.write(Path(home, f"{kind}.gguf"), kind)
        flags = ["--models-dir", home, "--prompt-cache-path", Path(home, "cache"), *FLAGS.split()]
        with serving(*flags) as server:
            faults = asyncio.run(soak(server, arguments))
            faults += stop(server)
    for fault, count in Counter(faults).most_common(20):
        print(f"FAULT ({count}x): {fault}")
    print("Failed." if faults else "Passed.")
    sys.exit(bool(faults))


async def soak(server: Server, arguments: argparse.Namespace) -> list[str]:
    scores = {model: cold_scores(server.http, model) for model in MODELS}
    before, seconds = metrics(server), 60 * arguments.minutes
    started = time.monotonic()
    weather = Weather(MODELS, calm_from=started + STORMY_SHARE * seconds, end=started + seconds)
    clients = [
        Client(server.url, random.Random(f"{arguments.seed} {index}"), weather, scores)
        for index in range(arguments.clients)
    ]
    footprints = Footprints(server.process.pid)
    await asyncio.gather(
        kill_workers(server, weather, arguments.kill_every, random.Random(arguments.seed)),
        footprints.follow(weather.end),
        *(client.run() for client in clients),
    )
    outcomes = sum((client.outcomes for client in clients), Counter())
    print(f"{outcomes.total()} requests from {len(clients)} clients:", dict(outcomes))
    print(f"The longest took {max(client.longest_seconds for client in clients):.1f} s.")
    faults = [fault for client in clients for fault in client.faults]
    faults += [
        f"No request was {kind}." for kind in ("answered", "cancelled", "killed") if not outcomes[kind]
    ]
    faults += audit(server, before, outcomes, weather)
    return faults + footprints.faults(started, weather.calm_from, weather.end)


async def kill_workers(server: Server, weather: Weather, every: float, rng: random.Random) -> None:
    while time.monotonic() + 1.5 * every < weather.calm_from:
        await asyncio.sleep(rng.uniform(0.5, 1.5) * every)
        models = (await asyncio.to_thread(server.http.get, "/corral/models")).json()["models"]
        if victims := [model for model in models if model["state"] in ("loading", "busy")]:
            victim = rng.choice(victims)
            for worker in workers_of(server.process.pid):
                if worker.pid == victim["pid"]:
                    weather.kills.append((victim["name"], time.monotonic()))
                    worker.kill()


def audit(server: Server, before: dict[str, float], outcomes: Counter[str], weather: Weather) -> list[str]:
    """The server's own books must agree with its clients'."""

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
    # One that was abandoned at once may never have been sent.
    if not outcomes.total() - outcomes["abandoned"] <= ended <= outcomes.total():
        faults.append(f"The server counted {ended} requests, and its clients {outcomes.total()}.")
    if crashes > len(weather.kills):
        faults.append(f"{crashes} workers died, and only {len(weather.kills)} were killed.")
    return faults + [line.strip() for line in server.log if "Traceback" in line or "is ignored" in line]


def stop(server: Server) -> list[str]:
    workers: list[psutil.Process] = workers_of(server.process.pid)
    server.process.terminate()
    if status := server.process.wait(120):
        return [f"After SIGTERM the server exited with {status}."]
    return [] if all(map(has_ended, workers)) else ["A worker outlived the server."]


if __name__ == "__main__":
    main()
