"""Runs `corral serve` in a process of its own, on loopback."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import anthropic
import httpx
import openai

CORRAL = [sys.executable, "-m", "corral"]


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    http: httpx.Client
    openai: openai.OpenAI
    anthropic: anthropic.Anthropic
    log: list[str]
    """The lines of the server's log so far."""


@contextmanager
def serving(*arguments, env=None, verb="serve", command_prefix=()):
    command = [*command_prefix, *CORRAL, verb, "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        log = []
        reader = threading.Thread(target=_copy, args=[process.stderr, log])
        try:
            while not (found := re.search(r"Serving (\S+): ", "".join(log))):
                log.append(process.stderr.readline())
                assert log[-1], "".join(log)
            reader.start()
            url = found[1]
            with (
                httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
                openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
                anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as claude,
            ):
                yield Server(process, url, http, client, claude, log)
        finally:
            process.terminate()
            if reader.ident:
                reader.join()
        assert not [line for line in log if "Traceback" in line]


def _copy(pipe, lines):
    for line in pipe:
        lines.append(line)
