from dataclasses import dataclass
from pathlib import Path

import pytest

from corral.core.keys import KeyFile
from tests.serving import Server, serving

LIMITS = {
    "max-body": 300_000,
    "max-nesting": 20,
    "max-values": 5000,
    "max-text": 100_000,
    "max-messages": 30,
    "max-images": 2,
    "max-tools": 3,
    "max-prompts": 130,
    "max-stops": 4,
    "max-stop-length": 10,
    "max-schema": 500,
    "max-queue": 3,
    "max-queue-bytes": 400_000,
}


@dataclass
class Team:
    server: Server
    keys_file: Path
    keys: dict[str, str]

    def headers(self, name):
        return {"Authorization": f"Bearer {self.keys[name]}"}

    def send(self, name, method, path, body=None, headers=None, **arguments):
        headers = (self.headers(name) if name else {}) | (headers or {})
        return self.server.http.request(method, path, json=body, headers=headers, **arguments)

    def post(self, name, path, body=None, **arguments):
        return self.send(name, "POST", path, body, **arguments)


@pytest.fixture(scope="module")
def team(tmp_path_factory, dense):
    """A server with keys and small limits. Ann and her laptop are one tenant."""
    file = KeyFile(tmp_path_factory.mktemp("team") / "keys.json")
    keys = {"root": "given-by-flag", "boss": file.add("boss", admin=True)}
    keys |= {"ann": file.add("ann"), "laptop": file.add("laptop", tenant="ann"), "bob": file.add("bob")}
    flags = [word for name, most in LIMITS.items() for word in (f"--{name}", most)]
    flags += ["--api-key", keys["root"], "--keys-file", file.path, "--context", 2048, "--threads", 1]
    flags += ["--allow-origin", "https://*.friend.example", "--allow-host", "llm.example.com"]
    with serving(dense, *flags) as server:
        yield Team(server, file.path, keys)
