"""Starts a server under test on loopback, and times its replies."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

Message = dict[str, str]
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# These options sample, because a small model repeats itself when greedy, which flatters speculative decoding.
SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "min_p": 0.0, "ignore_eos": True}


@dataclass
class Reply:
    """A streamed reply, with the times at which it was requested and each of its chunks arrived."""

    sent: float
    text: str = ""
    tokens: int = 0
    arrivals: list[float] = field(default_factory=list)

    @property
    def first_token_seconds(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def seconds_per_token(self) -> float:
        return (self.arrivals[-1] - self.arrivals[0]) / (self.tokens - 1)


class Server:
    """One server process, started from a command with {model} and {port} in it."""

    def __init__(self, command: str, model: Path, home: str, embeds: bool) -> None:
        self.command, self.model, self.home, self.embeds = command, model, home, embeds

    def start(self) -> None:
        """Start the process on a free port, and wait until it has answered a first request."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        with Path(self.home, "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                shlex.split(self.command.format(model=shlex.quote(str(self.model)), port=port)),
                env=os.environ | {"CORRAL_HOME": self.home},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.first_request()
                return
            except (urllib.error.URLError, ConnectionError):
                time.sleep(0.1)
        self.stop()
        raise RuntimeError(f"did not start: {Path(self.home, 'server.log').read_text()[-300:]}")

    def first_request(self) -> None:
        """Send the request whose answer shows that the server is ready."""
        if self.embeds:
            self.embed(["Hello"])
        else:
            self.chat([user("Hello")], max_tokens=2, **SAMPLED)

    def stop(self) -> None:
        if self.process.poll() is None:
            self.process.terminate()
            try:
                self.process.wait(30)
            except subprocess.TimeoutExpired:
                os.killpg(self.process.pid, signal.SIGKILL)

    def restart(self, *, keep_cache: bool) -> None:
        self.stop()
        if not keep_cache:
            shutil.rmtree(Path(self.home, "cache"), ignore_errors=True)
        self.start()

    def resident_bytes(self) -> int:
        """Return the resident memory of the server and all its child processes."""
        parent = psutil.Process(self.process.pid)
        return sum(process.memory_info().rss for process in (parent, *parent.children(recursive=True)))

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        data = json.dumps({"model": self.model.stem, **body}).encode()
        request = urllib.request.Request(f"{self.url}/v1/{route}", data, {"Content-Type": "application/json"})
        return OPENER.open(request, timeout=900)

    def embed(self, texts: list[str]) -> None:
        with self._post("embeddings", {"input": texts}) as response:
            if len(json.load(response)["data"]) != len(texts):
                raise RuntimeError("an embedding is missing")

    def chat(self, messages: list[Message], reply: Reply | None = None, **options: Any) -> Reply:
        """Stream a chat completion. Pass a `reply` to watch it fill from another thread."""
        body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}, **options}
        reply = reply or Reply(time.perf_counter())
        with self._post("chat/completions", body) as stream:
            for line in stream:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line[6:])
                if "error" in chunk:
                    raise RuntimeError(str(chunk["error"]))
                if chunk.get("usage"):
                    reply.tokens = chunk["usage"]["completion_tokens"]
                if chunk["choices"] and (text := chunk["choices"][0]["delta"].get("content")):
                    reply.text += text
                    reply.arrivals.append(time.perf_counter())
        if options.get("ignore_eos") and reply.tokens != options["max_tokens"]:
            raise RuntimeError(f"asked for {options['max_tokens']} tokens, got {reply.tokens}")
        return reply


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def system(text: str) -> Message:
    return {"role": "system", "content": text}
