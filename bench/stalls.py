"""Measures how long one tenant's largest requests hold up /health and another tenant's stream, and their memory.

    python -m bench.stalls MODEL.gguf [ROW ...]

`bench.standins` writes a suitable model, `bare`, with any of llama.cpp's vocabularies.

Every request is within the default limits on a body. The server and its worker each run under a cap on their address
space. The exit status is 1 if a request stalls the others for more than a second, takes more than ten times its size
in memory beyond a fixed amount, or gets no proper answer. Linux only.
"""

import json
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from bench.growth import Body, image_request, prose, schema, status_bytes
from bench.server import user
from tests import multimodal, tiny
from tests.serving import Server, serving

CAP_BYTES = 6 * 10**9
MOST_STALL_SECONDS = 1.0
MOST_TIMES_ITS_SIZE, FIXED_BYTES = 10, 600 * 10**6
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MANY = {"model": "tiny", "prompt": ["a"] * 128, "n": 128}
BIASES = dict.fromkeys(range(40_000), 1)
ON_TINY = {"model": "tiny", "messages": [user("a")]}
REPLY = {"role": "assistant", "content": "a"}


class Row(NamedTuple):
    path: str
    body: Callable[[], Body]
    leaves_after: float = 120
    """The client hangs up after this many seconds. By default that is a failure."""
    beside: Body = {"regex": "[a-z ]*"}  # noqa: RUF012
    """The options of the other tenant's stream."""


def text(megabytes: int) -> str:
    return prose(200_000)[: 10**6] * megabytes


def blocks(count: int) -> Body:
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * count}]}


def huge_image() -> Body:
    url = "data:image/png;base64," + "A" * 290 * 10**6
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


ROWS = {
    # This comes first, since a worker builds its vocabulary for constraints only once.
    "a first constraint": Row(
        COMPLETIONS, lambda: {"prompt": "a", "regex": "b+"}, beside={"ignore_eos": True}
    ),
    "wrong messages": Row(CHAT, lambda: {"messages": [1] * 1_900_000}),
    "wrong stop strings": Row(CHAT, lambda: ON_TINY | {"stop": [1] * 1_900_000}),
    "wrong items": Row("/v1/responses", lambda: {"input": [1] * 1_900_000}),
    "wrong biases": Row(CHAT, lambda: ON_TINY | {"logit_bias": dict.fromkeys(range(490_000), "x")}),
    "too many messages": Row("/v1/messages", lambda: {"messages": [user("a")] * 240_000}),
    "too many texts": Row("/v1/embeddings", lambda: {"input": ["a"] * 1_900_000}),
    "too many prompts": Row("/completions", lambda: {"prompt": ["a"] * 1_900_000}),
    "empty lists": Row(CHAT, lambda: ON_TINY | {"unknown": [[]] * 990_000}),
    "blocks in one message": Row("/v1/messages", lambda: blocks(240_000)),
    "token ids": Row(COMPLETIONS, lambda: {"prompt": [1000] * 1_900_000}),
    "a long prompt": Row(COMPLETIONS, lambda: {"prompt": text(30)}),
    "a long chat": Row(CHAT, lambda: {"messages": [user(text(30))]}),
    "one long word": Row(COMPLETIONS, lambda: {"prompt": "a" * 30 * 10**6}),
    "a long prompt to truncate": Row(COMPLETIONS, lambda: {"prompt": text(30), "truncate": True}),
    "one long word to truncate": Row(COMPLETIONS, lambda: {"prompt": "a" * 30 * 10**6, "truncate": True}),
    "a long text to tokenize": Row("/tokenize", lambda: {"content": text(8)}),
    "a prediction": Row(COMPLETIONS, lambda: MANY | {"prompt": ["a"] * 16, "prediction": text(1)}, 3),
    "a long prediction": Row(COMPLETIONS, lambda: {"prompt": "a", "prediction": text(8), "max_tokens": 9}),
    "a long memory": Row(COMPLETIONS, lambda: {"prompt": "a", "memory": text(30)}),
    "tokens to detokenize": Row("/detokenize", lambda: {"tokens": [1000] * 1_900_000}),
    "choices with stop strings": Row(COMPLETIONS, lambda: MANY | {"stop": [*map(str, range(1024))]}, 3),
    "choices of long prompts": Row(COMPLETIONS, lambda: MANY | {"prompt": ["q" * 4000] * 128}, 3),
    "choices with biases": Row(
        COMPLETIONS, lambda: {"prompt": ["a"] * 128, "n": 128, "logit_bias": BIASES}, 3
    ),
    "choices with a schema": Row(COMPLETIONS, lambda: MANY | {"json_schema": schema(1000)}, 3),
    "prompts to report": Row("/completion", lambda: {"prompt": [text(1)[:15_000]] * 1000}, 10),
    "biases by either name": Row("/completions", lambda: {"prompt": "a", "logit_bias": [[5, 1]] * 600_000}),
    "a long chat to truncate": Row(
        CHAT, lambda: {"messages": [user(text(1)[:3000]), REPLY] * 9000 + [user("a")], "truncate": True}
    ),
    "starts of control tokens": Row(CHAT, lambda: {"messages": [user("<|" * 15 * 10**6)]}),
    "control tokens": Row(CHAT, lambda: {"messages": [user("<|im_end|>" * 3 * 10**6)]}),
    "images": Row(CHAT, lambda: {"model": "seeing"} | image_request(10)),
    "images and an emoji": Row(CHAT, lambda: {"model": "seeing", "user": "🦩"} | image_request(10)),
    "one huge image": Row(CHAT, lambda: {"model": "seeing", "messages": [huge_image()]}),
}


@contextmanager
def bystanders(server: Server, model: str, options: Body) -> Iterator[list[list[float]]]:
    """Poll /health and stream replies as another tenant, and give the times at which each was heard from."""
    polled, streamed, is_over = [time.monotonic()], [], threading.Event()
    body = {"model": model, "prompt": "a", "max_tokens": 3000, "min_tokens": 3000} | options

    def poll() -> None:
        while not is_over.wait(0.05):
            server.http.get("/health").raise_for_status()
            polled.append(time.monotonic())

    def stream() -> None:
        while not is_over.is_set():
            asked = {"json": body | {"stream": True}, "headers": {"x-api-key": "other"}}
            with server.http.stream("POST", COMPLETIONS, **asked) as reply:  # type: ignore[arg-type]
                for _ in reply.raise_for_status().iter_raw():
                    streamed.append(time.monotonic())
                    if is_over.is_set():
                        break

    threads = [threading.Thread(target=work) for work in (poll, stream)]
    for thread in threads:
        thread.start()
    while len(streamed) < 2 and threads[1].is_alive():
        time.sleep(0.01)
    try:
        yield [polled, streamed]
        time.sleep(0.3)  # A hang-up has its own cost.
    finally:
        is_over.set()
        for thread, times in zip(threads, (polled, streamed), strict=True):
            thread.join()
            times.append(time.monotonic())


def measure(server: Server, name: str, row: Row, default_model: str) -> bool:
    """Send one request, print its row of the table, and return whether it kept within the bounds."""
    body = {"model": default_model, "max_tokens": 1} | row.body()
    data, status = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode(), None
    processes = [parent := psutil.Process(server.process.pid), *parent.children()]
    with bystanders(server, body["model"], row.beside) as heard:
        for process in processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
        held, started = sum(status_bytes(process, "VmRSS") for process in processes), time.monotonic()
        with suppress(httpx.ReadTimeout):
            pieces = (data[start : start + 2**20] for start in range(0, len(data), 2**20))
            headers = {"x-api-key": "heavy"}
            status = server.http.post(
                row.path, content=pieces, headers=headers, timeout=row.leaves_after
            ).status_code
        seconds = time.monotonic() - started
    rise = sum(status_bytes(process, "VmHWM") for process in processes) - held
    health, stream = (max(after - before for before, after in pairwise(times)) for times in heard)
    is_answered = status < 500 if status else row.leaves_after < Row._field_defaults["leaves_after"]
    is_good = is_answered and max(health, stream) <= MOST_STALL_SECONDS
    is_good &= rise <= FIXED_BYTES + MOST_TIMES_ITS_SIZE * len(data)
    print(
        f"| {name} | {len(data) / 1e6:.1f} MB | {status or 'left'} after {seconds:.1f} s | {health:.2f} s "
        f"| {stream:.2f} s | {rise / 1e6:,.0f} MB |{'' if is_good else ' FAULT'}",
        flush=True,
    )
    return is_good


def main(model: Path, names: list[str]) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (CAP_BYTES, CAP_BYTES))
    print("| Request | Size | Answer | Longest wait for /health | For the stream | Rise in peak memory |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as home:
        projector = multimodal.write_projector(Path(home, "projector.gguf"))
        small = tiny.write(Path(home, "tiny.gguf"))
        Path(home, "seeing.yaml").write_text(
            json.dumps({"name": "seeing", "mmproj": str(projector), "parameters": {"model": str(small)}})
        )
        flags = ["--threads", 1, "--context", 4096, "--cache-disk", 0, "--api-key=heavy", "--api-key=other"]
        with serving(model, small, Path(home, "seeing.yaml"), *flags) as server:
            name = server.http.get("/v1/models", headers={"x-api-key": "other"}).json()["data"][0]["id"]
            results = [measure(server, row, ROWS[row], name) for row in names or ROWS]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
