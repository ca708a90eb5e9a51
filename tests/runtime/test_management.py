import json
import os
import shutil
import socket
import subprocess
import time

import pytest

from tests import tiny
from tests.processes import eventually
from tests.serving import CORRAL, serving


@pytest.fixture(scope="module")
def server(tmp_path_factory, dense):
    folder = tmp_path_factory.mktemp("managed")
    shutil.copy(dense, folder / "a.gguf")
    (folder / "list.yml").write_text("- {name: listed, parameters: {model: a.gguf}}")
    variables = {"CORRAL_DEFAULT_MODEL": "listed", "CORRAL_MAX_LOADED": "1", "CORRAL_KEEP_ALIVE": "1h"}
    with serving("--config-file", folder / "list.yml", "--threads", 1, env=os.environ | variables) as server:
        yield server


def models(server):
    return server.http.get("/corral/models").json()["models"]


def command(port, *arguments):
    return subprocess.run([*CORRAL, *arguments, "--port", str(port)], capture_output=True, text=True)


def complete(server, **fields):
    return server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1} | fields)


def test_keep_alive_and_the_default_model(server):
    def minutes_left():
        (model,) = models(server)
        return model["expires_at"] and round((model["expires_at"] - time.time()) / 60)

    assert complete(server).json()["model"] == "listed"
    assert minutes_left() == 60
    for keep_alive, minutes in [(-1, None), ("1h30m", 90), ("-1", None)]:
        assert complete(server, keep_alive=keep_alive).status_code == 200
        assert minutes_left() == minutes
    assert complete(server, keep_alive="soon").status_code == 400
    assert complete(server, keep_alive=0).status_code == 200
    assert eventually(lambda: not models(server))


def test_a_load_streams_its_progress_and_ps_and_stop_see_it(server):
    response = server.http.post("/corral/load", json={"settings": {"num_ctx": 96}, "stream": True})
    *steps, last = [json.loads(line[6:]) for line in response.text.split("\n\n") if line]
    done = [step["done_bytes"] for step in steps if step["action"] == "loading"]
    assert done == sorted(done)
    assert len(set(done)) > 2
    assert done[-1] == steps[-1]["total_bytes"]
    assert (last["action"], last["facts"]["context"]) == ("loaded", 96)
    assert complete(server, prompt="a " * 100).json()["error"]["code"] == "context_length_exceeded"

    port = server.http.base_url.port
    header, row = command(port, "ps").stdout.splitlines()
    assert row.split()[:2] == ["listed", "idle"]
    assert row[header.index("CONTEXT") :].split() == ["96", "1", "0", "0", "in", "60", "min"]
    stopped = command(port, "stop", "listed", "other")
    assert (stopped.returncode, stopped.stdout) == (1, "Unloaded listed.\n")
    assert "Not loaded: other." in stopped.stderr
    assert not models(server)


@pytest.mark.parametrize("stream", [False, True])
def test_a_load_over_http_reaches_no_file(server, dense, stream):
    for body, status, words in [
        ({"model": str(dense)}, 404, "No model is named"),
        ({"settings": {"lora_adapter": str(dense)}}, 400, "lora cannot be set over HTTP"),
        ({"settings": {"draft_model": str(dense)}}, 400, "draft_model cannot be set over HTTP"),
        ({"settings": {"trusted": True}}, 400, "no option 'trusted'"),
        ({"settings": {"context": 1}}, 400, "context"),
        ({"context": 64}, 400, "context belongs inside settings"),
    ]:
        response = server.http.post("/corral/load", json=body | {"stream": stream})
        assert response.status_code == status
        assert words in response.json()["error"]["message"]


def test_ps_says_when_no_server_answers():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = command(unused.getsockname()[1], "ps")
    assert result.returncode == 1
    assert result.stderr.startswith("corral: No server answers on 127.0.0.1 port")


def test_the_page_lists_the_model_that_has_a_name_which_two_claim_and_who_has_adapters(dense, tmp_path):
    adapter = tiny.write_lora(tmp_path / ".adapter.gguf")
    (tmp_path / "tuned.yaml").write_text(f"{{name: tuned, model: {dense}, lora: [{adapter}]}}")
    for file in ("a.yaml", "b.yaml"):
        (tmp_path / file).write_text(f"{{name: poet, model: {dense}}}")
    with serving("--models-dir", tmp_path) as server:
        models = server.http.get("/corral/catalog").json()["models"]
    listed = [(model["name"], model["problem"], model["has_adapters"]) for model in models]
    assert listed == [("poet", None, False), ("tuned", None, True)]
    assert any("No model is loaded" in line for line in server.log)
