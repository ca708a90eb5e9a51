"""`corral run` and `corral launch` beside a running server."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tomllib

import pytest

from corral.cli.agents import AGENTS, Target
from tests.serving import CORRAL, serving

# This stands in for an agent: it asks the server that it was pointed at, and prints what it was given.
AGENT = f"""#!{sys.executable}
import json, os, sys, urllib.request
url, key = os.environ["ANTHROPIC_BASE_URL"], os.environ["ANTHROPIC_AUTH_TOKEN"]
request = urllib.request.Request(url + "/v1/models", headers={{"Authorization": "Bearer " + key}})
models = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open(request))["data"]
print(json.dumps([json.load(open(sys.argv[2]))["env"], sys.argv[3:], models]))
sys.exit(3)
"""


@pytest.fixture(scope="module")
def server(dense, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (folder / "wild.yaml").write_text(f"{{name: wild, model: {dense}, temperature: 5, context: 128}}")
    shutil.copy(dense, folder / "plain.gguf")
    with serving("--models-dir", folder) as server:
        server.folder = folder
        yield server


def corral(server, *arguments, path=""):
    variables = {"CORRAL_LOCAL": "0", "CORRAL_PORT": server.url.rpartition(":")[2]}
    variables["PATH"] = f"{path}{os.pathsep}{os.environ['PATH']}"
    command = [*CORRAL, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | variables, input="", capture_output=True, text=True)


def test_run_uses_the_server_and_prints_the_same_without_it(server):
    flags = ["hi", "--seed", 1, "--max-tokens", 8, "--models-dir", server.folder]
    local = corral(server, "run", "wild", *flags, "--local")
    assert (local.stderr, server.http.get("/corral/models").json()["models"]) == ("", [])
    served = corral(server, "run", "wil", *flags)
    assert served.stderr.splitlines() == ["Taking wil to mean wild.", f"Using the server at {server.url}."]
    assert served.stdout == local.stdout != ""


def test_run_never_takes_the_servers_model_for_another_file_of_the_same_name(server, dense, tmp_path):
    done = corral(server, "run", shutil.copy(dense, tmp_path / "plain.gguf"), "hi", "--max-tokens", 1)
    assert (done.returncode, "does not have this model" in done.stderr) == (0, True)


def test_the_list_of_models_gives_kinds_and_contexts(server):
    wild = server.http.get("/v1/models/wild").json()
    assert (wild["kind"], wild["context"]) == ("chat", 128)


@pytest.mark.parametrize("flags", [[], ["--context", 96]], ids=["finds", "starts"])
def test_launch_runs_the_agent_against_a_server(server, tmp_path, flags):
    (tmp_path / "claude").write_text(AGENT)
    (tmp_path / "claude").chmod(0o755)
    model = server.folder / "plain.gguf" if flags else "wild"
    done = corral(server, "launch", "claude", model, *flags, "--", "-p", "a b", path=tmp_path)
    variables, arguments, models = json.loads(done.stdout)
    assert (done.returncode, arguments) == (3, ["-p", "a b"])
    context = {model["id"]: model["context"] for model in models}[variables["ANTHROPIC_MODEL"]]
    assert int(variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == context == (96 if flags else 128)
    assert (variables["ANTHROPIC_BASE_URL"] == server.url) == (not flags)
    if flags:  # The port is free again, so the server has stopped with the agent.
        socket.create_server(("127.0.0.1", int(variables["ANTHROPIC_BASE_URL"].rpartition(":")[2]))).close()


def test_a_models_name_stays_text_and_the_key_is_no_argument(tmp_path):
    target = Target("http://127.0.0.1:1", "sesame", 'a "b" \\ é', 4096, sees=False, scratch=tmp_path)
    calls = {name: agent.invoke(target) for name, agent in AGENTS.items()}
    assert not any("sesame" in word for call in calls.values() for word in call.arguments)
    assert tomllib.loads("\n".join(calls["codex"].arguments[1::2]))["model"] == target.model
    config = json.loads(calls["opencode"].variables["OPENCODE_CONFIG_CONTENT"])
    assert config["provider"]["corral"]["models"][target.model]["limit"] == {"context": 4096, "output": 1024}
