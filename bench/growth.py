"""Measures a request's time and memory at a usual size and at ten times that.

    python -m bench.growth MODEL.gguf [ROW ...]

Each size gets a new server. Time is the CPU time of the server and its worker; memory is the rise in their peaks.
A request that is longer than the context is parsed, rendered and tokenized, and then refused. Linux only.
"""

import base64
import io
import json
import random
import re
import sys
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

from bench.server import OPENER, Server, user
from tests import multimodal, tiny

Body = dict[str, Any]
WORDS = "the model reads each file and then writes a short answer about what it found there".split()  # noqa: SIM905


def prose(words: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def turns(count: int) -> list[Body]:
    return [{"role": ("user", "assistant")[i % 2], "content": prose(50, i)} for i in range(count + 1)]


def schema(fields: int, tag: str = "") -> Body:
    kinds = ("string", "integer", "boolean")
    named = {f"field_{tag}{i}": {"type": kinds[i % 3], "description": prose(8, i)} for i in range(fields)}
    return {"type": "object", "properties": named, "required": [*named]}


def tools(count: int) -> list[Body]:
    return [
        {"type": "function", "function": {"name": f"tool_{i}", "parameters": schema(5, f"{i}_")}}
        for i in range(count)
    ]


def image_part(seed: int) -> Body:
    """Return a content part that holds a PNG file of just under 20 MB."""
    noise = Image.frombytes("RGB", (2570, 2570), random.Random(seed).randbytes(2570 * 2570 * 3))
    noise.save(file := io.BytesIO(), "PNG", compress_level=0)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def image_request(count: int) -> Body:
    return {
        "messages": [
            {"role": "user", "content": [*map(image_part, range(count)), {"type": "text", "text": "a"}]}
        ]
    }


HELLO = {"messages": [user("Hello")]}
# Each row's usual size, and the function that makes a request of a given size.
ROWS: dict[str, tuple[int, Callable[[int], Body]]] = {
    "messages": (1000, lambda size: {"messages": turns(size)}),
    "tools": (100, lambda size: {"messages": turns(60), "tools": tools(size)}),
    "words in one message": (100_000, lambda size: {"messages": [user(prose(size))]}),
    "letters in one word": (100_000, lambda size: {"messages": [user("a" * size)]}),
    "fields of a schema": (200, lambda size: {"messages": turns(60), "json_schema": schema(size)}),
    "prompts": (500, lambda size: {"prompt": [prose(3, i) for i in range(size)]}),
    "stop strings": (
        100,
        lambda size: (
            HELLO | {"stop": [f"stop {i}" for i in range(size)], "max_tokens": 1000, "ignore_eos": True}
        ),
    ),
    "image of 20 MB": (1, image_request),
}
# These rows run the model, so they use a tiny one, whose own time does not hide the server's.
ON_A_TINY_MODEL = ("prompts", "stop strings", "image of 20 MB")


def status_bytes(process: psutil.Process, name: str) -> int:
    """Read a size, such as VmRSS, from the process's status in /proc."""
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])


def send(server: Server, body: Body) -> None:
    """Send a request. A refusal for its length is expected, and any other error raises."""
    route = "completions" if "prompt" in body else "chat/completions"
    data = json.dumps({"max_tokens": 1} | body).encode()
    try:
        OPENER.open(urllib.request.Request(f"{server.url}/v1/{route}", data), timeout=300).read()
    except urllib.error.HTTPError as error:
        if b"context_length_exceeded" not in (reply := error.read()):
            raise RuntimeError(reply) from None


def cost(server: Server, body: Body) -> tuple[float, int]:
    """Start the server, and return the CPU seconds and the rise in peak memory that one request causes."""
    server.start()
    try:
        processes = [parent := psutil.Process(server.process.pid), *parent.children()]
        for process in processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
        held = sum(status_bytes(process, "VmRSS") for process in processes)
        seconds = -sum(sum(process.cpu_times()[:2]) for process in processes)
        send(server, body)
        seconds += sum(sum(process.cpu_times()[:2]) for process in processes)
        return seconds, sum(status_bytes(process, "VmHWM") for process in processes) - held
    finally:
        server.stop()


def main(model: Path, rows: list[str]) -> None:
    serve = f"{sys.executable} -m corral serve {{model}} --port {{port}} --threads 1 --context 2048 --cache-disk 0"
    with tempfile.TemporaryDirectory() as home:
        projector = multimodal.write_projector(Path(home, "projector.gguf"))
        small = Server(
            f"{serve} --mmproj {projector}", tiny.write(Path(home, "tiny.gguf")), home, embeds=False
        )
        for name in rows or ROWS:
            usual, make = ROWS[name]
            server = small if name in ON_A_TINY_MODEL else Server(serve, model, home, embeds=False)
            costs = [cost(server, make(size)) for size in (usual, 10 * usual)]
            cells = " | ".join(f"{seconds:.2f} s, {size / 1e6:,.0f} MB" for seconds, size in costs)
            print(f"| {usual:,} {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
