"""`corral serve` in a process of its own, on loopback."""

import re
import subprocess
import sys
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


@contextmanager
def serving(*arguments, env=None):
    command = [*CORRAL, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            said = ""
            while not (found := re.search(r"Serving (\S+)/v1", said)):
                line = process.stderr.readline()
                assert line, said
                said += line
            url = found[1]
            with (
                httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
                openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
                anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as claude,
            ):
                yield Server(process, url, http, client, claude)
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()
