"""Times `classify` against llama-server answering under an `enum` schema, on short rows. Run nothing else meanwhile."""

import argparse
import json
import random
import shlex
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import corral
from bench.server import Server
from corral.catalog import Catalog
from corral.client import tasks
from corral.runtime.machine import usable_cores

INSTRUCTION = "Give the sentiment of the review."
PEER_SLOTS = 4

THINGS = [
    "kettle",
    "lamp",
    "phone case",
    "backpack",
    "desk chair",
    "blender",
    "keyboard",
    "tent",
    "watch",
    "rug",
]
VERDICTS = [
    "works perfectly", "broke after a week", "is just what I wanted", "was a waste of money", "does the job",
    "arrived damaged", "looks better than in the photos", "is neither good nor bad", "feels cheap", "is superb",
]  # fmt: skip
ASIDES = ["", "", " I would buy it again.", " Delivery took {} days.", " I paid {} dollars.", " Never again."]


def reviews(count: int, rng: random.Random) -> list[str]:
    """Return short reviews. Each starts with its own number, so that none is served from another's prefix."""
    return [
        f"{number}. The {rng.choice(THINGS)} {rng.choice(VERDICTS)}.{rng.choice(ASIDES).format(rng.randrange(2, 60))}"
        for number in range(count)
    ]


def time_corral(model: Path, texts: list[str], labels: list[str]) -> float:
    with tempfile.TemporaryDirectory() as home, corral.Engine(home=home, threads=usable_cores()) as engine:
        engine.chat(model, "Hello", max_tokens=2)
        started = time.perf_counter()
        results = engine.classify(model, texts, labels, INSTRUCTION, progress=False)
        seconds = time.perf_counter() - started
    if not all(isinstance(result, corral.Classification) for result in results):
        raise RuntimeError("a row failed")
    return seconds


def time_peer(peer: Path, model: Path, texts: list[str], labels: list[str]) -> float:
    """Send llama-server the same messages as `classify` makes, as many at once as it has slots by default."""
    task = tasks.classify(labels, INSTRUCTION)
    chats = [task.request(text).prompts[0].messages[:-1] for text in texts]
    answer = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "enum": labels}}}
    command = f"{shlex.quote(str(peer))} -m {{model}} --port {{port}} -t {usable_cores()}"
    with tempfile.TemporaryDirectory() as home, ThreadPoolExecutor(PEER_SLOTS) as threads:
        server = Server(command, model, home, embeds=False)
        try:
            server.start()
            started = time.perf_counter()
            replies = [
                *threads.map(lambda chat: server.chat(chat, temperature=0, response_format=answer), chats)
            ]
            seconds = time.perf_counter() - started
        finally:
            server.stop()
    if not all(json.loads(reply.text) in labels for reply in replies):
        raise RuntimeError("a reply is no label")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peer", type=Path, default=Path(".peer/bin/llama-server"))
    parser.add_argument("--labels", default="positive,negative,neutral")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model, labels = Catalog().resolve(args.model).path, args.labels.split(",")
    rounds = []
    for seed in range(args.rounds):
        texts = reviews(args.rows, random.Random(seed))
        rounds.append((time_corral(model, texts, labels), time_peer(args.peer, model, texts, labels)))
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"Corral {ours:.2f} s, llama-server {theirs:.2f} s: {theirs / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
