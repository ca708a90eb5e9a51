"""Measures what prefix-aware routing saves against round-robin, and what the cluster adds to a request's latency.

    python -m bench.cluster [REPLICAS]

The model is tiny, so that the times are the cluster's own. Everything runs in a network namespace that has only
loopback.
"""

import os
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx

from bench.server import SAMPLED, Server, system, user
from tests import loopback, tiny

CONVERSATIONS, TURNS, AT_ONCE, TIMED_REQUESTS = 24, 6, 6, 200
FLAGS = "{model} --port {port} --threads 1 --context 8192 --kv-tokens 131072 --cache-disk 0"
CORRAL = f"{sys.executable} -m corral"
# `corral cluster` with Ray's own router. The router is patched in late, since Ray must not be imported any earlier.
ROUND_ROBIN = """
from corral.cli import main
from corral.cluster import launch

def running(*arguments, start=launch.running):
    from ray.serve.experimental.round_robin_router import RoundRobinRouter
    from corral.cluster import deployments
    deployments.PrefixRouter = RoundRobinRouter
    return start(*arguments)

launch.running = running
main()
"""


def words(draw: random.Random, count: int) -> str:
    return " ".join(str(draw.randrange(1000)) for _ in range(count))


def converse(server: Server, seed: int) -> list[tuple[int, int]]:
    """Play one conversation, and return each turn's prompt tokens and cached tokens."""
    draw, turns = random.Random(seed), []
    messages = [system(words(random.Random(-1), 80))]
    for _ in range(TURNS):
        messages.append(user(words(draw, draw.randrange(20, 80))))
        body = {"messages": messages, "max_tokens": draw.randrange(8, 64)} | SAMPLED
        usage = httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120).json()["usage"]
        turns.append((usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]))
        # A random model's own text does not tokenize back to the tokens that it sampled.
        messages.append({"role": "assistant", "content": words(draw, 10)})
    return turns


def reuse(server: Server) -> str:
    """Return the table cells for prefix reuse: the hit rate, the share of tokens cached, and the tokens prefilled."""
    with ThreadPoolExecutor(AT_ONCE) as executor:
        conversations = list(executor.map(lambda seed: converse(server, seed), range(CONVERSATIONS)))
    hits = [turns[n][1] >= turns[n - 1][0] - 1 for turns in conversations for n in range(1, TURNS)]
    sent, reused = map(sum, zip(*(turn for turns in conversations for turn in turns), strict=True))
    return f"{statistics.mean(hits):.0%} | {reused / sent:.0%} | {sent - reused:,}"


def latency(server: Server) -> str:
    """Return the table cells for the time to first token: its 10th, 50th and 90th percentiles, in ms."""
    replies = [server.chat([user("Hello")], max_tokens=16, **SAMPLED) for _ in range(TIMED_REQUESTS)]
    deciles = statistics.quantiles([1000 * reply.first_token_seconds for reply in replies], n=10)
    return f"{deciles[0]:.1f} | {deciles[4]:.1f} | {deciles[8]:.1f}"


@contextmanager
def started(command: str, model: Path) -> Iterator[Server]:
    server = Server(f"{command} {FLAGS}", model, str(model.parent), embeds=False)
    server.start()
    try:
        yield server
    finally:
        server.stop()


def main(replicas: str = "2") -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write(Path(folder, "tiny.gguf"))
        Path(folder, "round_robin.py").write_text(ROUND_ROBIN)
        commands = {
            "corral serve": f"{CORRAL} serve",
            "corral cluster": f"{CORRAL} cluster --replicas {replicas}",
            "round-robin": f"{sys.executable} {folder}/round_robin.py cluster --replicas {replicas}",
        }
        print(
            "| | Hits | Prompt tokens reused | Computed | First token, ms: 10% | 50% | 90% | Load average |"
        )
        for name, command in commands.items():
            with started(command, model) as server:
                print(
                    f"| {name} | {reuse(server)} | {latency(server)} | {os.getloadavg()[0]:.1f} |", flush=True
                )


if __name__ == "__main__":
    if not loopback.is_confined():
        os.execvp("unshare", loopback.confined(sys.executable, "-m", "bench.cluster", *sys.argv[1:]))
    main(*sys.argv[1:])
