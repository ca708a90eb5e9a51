"""Keys: who gets in, and who may change models."""

import re
import subprocess
from types import SimpleNamespace

import anthropic
import ollama
import openai
import pytest
from fastapi.routing import iter_route_contexts

from corral.config.server import AuthConfig
from corral.core.errors import CorralError, InvalidRequestError
from corral.core.keys import KeyFile
from corral.server.app import create_app
from corral.server.errors import NoKeyError
from corral.server.middleware.auth import AccessPolicy
from tests.serving import CORRAL

HELLO = {"model": "dense", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
OPEN = {"/", "/page/x", "/health", "/healthz", "/readyz", "/v1/health"}


def corral(*arguments):
    return subprocess.run([*CORRAL, *map(str, arguments)], capture_output=True, text=True, timeout=60)


def every_route():
    for route in iter_route_contexts(create_app(SimpleNamespace(policy=None, monitor=None)).routes):
        for method in route.methods:
            yield method, re.sub(r"{.*?}", "x", route.path)


def test_every_route_but_health_and_the_page_needs_a_key(team):
    routes = [*every_route(), ("POST", "/health"), ("GET", "/not/a/route")]
    assert {("POST", "/v1/chat/completions"), ("GET", "/openapi.json")} < set(routes)
    for method, path in routes:
        is_open = path in OPEN and method in ("GET", "HEAD")
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            reply = team.send(None, method, path, headers=headers)
            assert (reply.status_code != 401) == is_open, (method, path)


@pytest.mark.parametrize(
    "header", ["Authorization: Bearer", "authorization: bearer ", "X-Api-Key:", "api-key:", "xi-api-key:"]
)
def test_a_key_is_taken_from_each_dialects_header(team, header):
    name, scheme = header.split(":")
    headers = {"Authorization": "Bearer placeholder"} if not scheme else {}
    headers[name] = f"{scheme} {team.keys['laptop']}".strip()
    reply = team.send(None, "GET", "/corral/caller", headers=headers)
    assert reply.json() == {"name": "laptop", "tenant": "ann", "admin": False}


def test_the_official_clients_send_a_key_and_understand_a_refusal(team):
    server, key = team.server, team.keys["bob"]
    with pytest.raises(openai.AuthenticationError, match="wrong or revoked"):
        server.openai.chat.completions.create(**HELLO)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        server.anthropic.messages.create(**HELLO)
    with pytest.raises(ollama.ResponseError, match=r"^This server needs an API key.*401"):
        ollama.Client(server.url, trust_env=False).list()
    assert ollama.Client(server.url, headers=team.headers("bob"), trust_env=False).list().models
    assert server.openai.with_options(api_key=key).chat.completions.create(**HELLO).choices
    assert server.anthropic.with_options(api_key=key).messages.create(**HELLO).usage.input_tokens


def test_a_key_is_added_and_revoked_while_the_server_runs(team):
    where = ("--keys-file", team.keys_file)
    key = corral("keys", "add", "carol", *where).stdout.strip()
    headers = {"x-api-key": key}
    assert team.send(None, "GET", "/v1/models", headers=headers).status_code == 200
    assert key not in team.keys_file.read_text()
    assert team.keys_file.stat().st_mode & 0o777 == 0o600
    assert re.search(r"^carol +carol +no ", corral("keys", "list", *where).stdout, re.MULTILINE)
    assert corral("keys", "revoke", "carol", *where).stdout == "Revoked carol.\n"
    assert team.send(None, "GET", "/v1/models", headers=headers).status_code == 401


CHANGES = [
    ("POST", "/corral/unload", {"model": "dense"}),
    ("POST", "/corral/load", {"settings": {"context": 512}}),
    ("POST", "/corral/load", {"settings": {"context": 512}, "stream": True}),
    ("POST", "/corral/load", {"keep_alive": 0}),
    ("POST", "/corral/estimate", {}),
    ("POST", "/lora-adapters", []),
    ("POST", "/api/pull", {"model": "dense"}),
    ("POST", "/api/create", {"model": "new", "from": "dense"}),
    ("POST", "/api/copy", {"source": "dense", "destination": "new"}),
    ("DELETE", "/api/delete", {"model": "dense"}),
    ("POST", "/api/generate", {"model": "dense", "keep_alive": 0}),
    ("POST", "/api/chat", HELLO | {"keep_alive": 0}),
    ("POST", "/v1/chat/completions", HELLO | {"keep_alive": "0s"}),
    ("POST", "/v1/messages", HELLO | {"keep_alive": 0, "stream": True}),
]


@pytest.mark.parametrize(("method", "path", "body"), CHANGES)
def test_changing_models_needs_an_admin_key(team, method, path, body):
    reply = team.send("ann", method, path, body)
    assert (reply.status_code, "--admin" in reply.text) == (403, True)


def test_only_an_admin_shortens_a_models_stay(team):
    def stay_after(name, keep_alive):
        assert team.post(name, "/corral/load", {"keep_alive": keep_alive}).status_code == 200
        return team.send(name, "GET", "/corral/models").json()["models"][0]["expires_at"]

    assert stay_after("ann", "1ms") is None
    hour = stay_after("boss", "1h")
    assert stay_after("ann", "1m") >= hour - 1
    assert stay_after("ann", -1) is None


def test_ps_and_stop_send_a_key(team):
    port = ("--port", team.server.url.rpartition(":")[2])
    assert "Give --api-key" in corral("ps", *port).stderr
    assert "dense" in corral("ps", *port, "--api-key", team.keys["ann"]).stdout
    assert corral("stop", "dense", *port, "--api-key", team.keys["root"]).stdout == "Unloaded dense.\n"


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "", "0", "192.0.2.1"])
def test_another_address_needs_a_key_or_the_flag(address, tmp_path):
    with pytest.raises(InvalidRequestError, match="--allow-keyless"):
        AccessPolicy(address=address, home=tmp_path)
    AccessPolicy(AuthConfig(allow_keyless=True), address=address)
    AccessPolicy(AuthConfig(api_key=("k",)), address=address)
    KeyFile(tmp_path / "keys.json").add("ann")
    AccessPolicy(address=address, home=tmp_path)


def test_serve_refuses_another_address_in_one_line():
    done = corral("serve", "--host", "0.0.0.0", "--port", 0)
    assert (done.returncode, done.stderr.count("\n"), "--allow-keyless" in done.stderr) == (1, 1, True)


@pytest.mark.parametrize("loss", ["revoked", "deleted", "damaged"])
def test_the_first_key_locks_a_server_and_losing_the_last_does_not_open_it(tmp_path, loss):
    policy, file = AccessPolicy(home=tmp_path), KeyFile(tmp_path / "keys.json")
    assert policy.identify("GET", "/v1/models", {}).admin
    headers = {b"x-api-key": file.add("ann").encode()}
    assert policy.identify("GET", "/v1/models", headers).name == "ann"
    {"revoked": lambda: file.revoke("ann"), "deleted": file.path.unlink}.get(
        loss, lambda: file.path.write_text("{")
    )()
    for sent in (headers, {}):
        with pytest.raises(NoKeyError):
            policy.identify("GET", "/v1/models", sent)


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b'{"version": 2, "keys": []}', b'{"version": 1, "keys": [{}]}']
)
def test_a_server_does_not_start_on_a_file_that_it_cannot_read(tmp_path, content):
    (tmp_path / "keys.json").write_bytes(content)
    with pytest.raises(CorralError, match="damaged or from a newer"):
        AccessPolicy(home=tmp_path)


def test_mistakes_with_keys_are_named(tmp_path):
    file = KeyFile(tmp_path / "keys.json")
    file.add("ann")
    for words, mistake in {
        "There is a key named ann": lambda: file.add("ann"),
        "is not a name": lambda: file.add("two\nlines"),
        "'' is not a name": lambda: file.add("bob", tenant=""),
        "No key is named": lambda: file.revoke("bob"),
        "not empty": lambda: AuthConfig.from_keywords({"api_key": [""]}),
        "does not exist": lambda: AccessPolicy(AuthConfig(keys_file=tmp_path / "typo.json")),
    }.items():
        with pytest.raises(InvalidRequestError, match=words):
            mistake()
