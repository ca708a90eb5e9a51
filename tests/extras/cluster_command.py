"""`corral cluster` with two real replicas. test_cluster.py runs this where there is only loopback."""

import ipaddress
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import ollama
import psutil
import pytest

from tests.loopback import is_confined
from tests.processes import eventually, has_ended
from tests.serving import serving
from tests.worker_hooks import Brake

KEY = "operator"
# This takes over a minute while the brake is applied, and so outlasts any poll.
LONG = {"max_tokens": 1500, "ignore_eos": True, "temperature": 1}


@pytest.fixture(scope="module")
def brake(tmp_path_factory):
    return Brake.on_steps(tmp_path_factory.mktemp("brake"))


@pytest.fixture(scope="module")
def cluster(dense, brake):
    assert is_confined()
    flags = ["--replicas", 2, "--threads", 1, "--context", 8192, "--kv-tokens", 32768, "--cache-disk", 0]
    flags += ["--api-key", KEY, "--quantization", "awq"]
    with serving(dense, *flags, verb="cluster", env=brake.env) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        server.openai.api_key = server.anthropic.api_key = KEY
        yield server
        started = family(server)
        folder = rays_folder(started).parent
        assert folder.stat().st_mode & 0o077 == 0
    until(lambda: all(map(has_ended, started)))
    assert not folder.exists()


def rays_folder(processes):
    words = (word for one in processes for word in one.cmdline())
    return next(Path(word.removeprefix("--temp_dir=")) for word in words if word.startswith("--temp_dir="))


def until(condition):
    assert eventually(condition)


def family(cluster):
    return [one for one in psutil.Process(cluster.process.pid).children(recursive=True) if not has_ended(one)]


def workers(cluster):
    return [one for one in family(cluster) if "corral.runtime.worker" in one.cmdline()]


def metric(cluster, name):
    return float(re.search(rf"^corral_{name}\S* (\S+)", cluster.http.get("/metrics").text, re.MULTILINE)[1])


def status(cluster):
    (model,) = cluster.http.get("/corral/models").json()["models"]
    return model


def user(text):
    return {"role": "user", "content": text}


def chat(cluster, messages, **options):
    body = {"messages": messages, "max_tokens": 8, "temperature": 0} | options
    return cluster.http.post("/v1/chat/completions", json=body)


def one_to_each(cluster, pool, topic, **options):
    """Send a request for each of two replicas, and return the futures of their replies once both run."""
    running = status(cluster)["running"]
    replies = [pool.submit(chat, cluster, [user(f"{topic} {n}")], **options) for n in range(2)]
    until(lambda: status(cluster)["running"] == running + 2)
    return replies


def begun_on_each(cluster, pool):
    """Read a long stream from each of two replicas up to its first text, and return the futures of the rest."""

    def begin(number):
        body = {"messages": [user(f"begun {number}")], "stream": True} | LONG
        request = cluster.http.build_request("POST", "/v1/chat/completions", json=body)
        lines = cluster.http.send(request, stream=True).iter_lines()
        next(line for line in lines if re.search('"content":"[^"]', line))
        return pool.submit("\n".join, lines)

    return [begin(number) for number in range(2)]


def test_every_dialect_gives_a_single_engines_reply(cluster, engine, dense):
    expected = engine.chat(dense, "Hello", max_tokens=8, temperature=0).text
    asked = {"model": "dense", "messages": [user("Hello")]}
    greedy = {"max_tokens": 8, "temperature": 0}
    assert cluster.openai.chat.completions.create(**asked, **greedy).choices[0].message.content == expected
    chunks = cluster.openai.chat.completions.create(**asked, **greedy, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    message = cluster.anthropic.messages.create(**asked, max_tokens=8, extra_body={"temperature": 0})
    assert message.content[0].text == expected
    llama = ollama.Client(cluster.url, headers={"Authorization": f"Bearer {KEY}"})
    options = {"num_predict": 8, "temperature": 0, "repeat_penalty": 1}
    assert llama.chat("dense:latest", [user("Hello")], options=options).message.content == expected
    assert llama.show("dense").details.family == "llama"
    assert cluster.http.post("/tokenize", json={"content": "Hi"}).json()["tokens"] == engine.tokenize(
        dense, "Hi"
    )
    assert cluster.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 8192


def test_the_ingress_keeps_responses_and_kobolds_runs(cluster, brake):
    first = cluster.openai.responses.create(model="dense", input="Hello", max_output_tokens=16)
    assert cluster.openai.responses.retrieve(first.id).output_text == first.output_text
    with ThreadPoolExecutor() as pool, brake.applied():
        body = {"prompt": "Once", "max_length": 6000, "ban_eos_token": True, "genkey": "k"}
        story = pool.submit(cluster.http.post, "/api/v1/generate", json=body)

        def so_far():
            return cluster.http.post("/api/extra/generate/check", json={"genkey": "k"}).json()["results"][0]

        until(lambda: so_far()["text"])
        cluster.http.post("/api/extra/abort", json={"genkey": "k"})
        assert 0 < story.result().json()["results"][0]["completion_tokens"] < 6000


def test_keys_and_errors_are_a_single_servers(cluster):
    assert httpx.post(f"{cluster.url}/v1/completions", json={"prompt": "Hi"}).status_code == 401
    too_long = chat(cluster, [user("x y " * 9000)], stream=True)
    assert (too_long.status_code, too_long.json()["error"]["code"]) == (400, "context_length_exceeded")
    other = chat(cluster, [user("Hi")], model="other")
    assert other.status_code == 404
    assert "serves only dense" in other.text
    assert [model.id for model in cluster.openai.models.list()] == ["dense"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/corral/unload", {"model": "dense"}),
        ("/corral/load", {"settings": {"context": 512}}),
        ("/corral/load", {"save": True}),
        ("/corral/pull", {"model": "owner/repo"}),
        ("/corral/remove", {"model": "dense"}),
        ("/api/pull", {"model": "owner/repo"}),
        ("/api/copy", {"source": "dense", "destination": "twin"}),
        ("/api/generate", {"model": "dense", "keep_alive": 0}),
        ("/v1/completions", {"prompt": "Hi", "keep_alive": 0}),
    ],
)
def test_the_model_is_fixed(cluster, route, body):
    refusal = cluster.http.post(route, json=body)
    assert refusal.status_code == 409
    assert "model is fixed" in refusal.text


def test_the_page_can_read_the_models_settings(cluster):
    assert cluster.http.get("/corral/settings?model=dense").json()["may_change"] is False
    assert cluster.http.get("/corral/pulls").json() == {"pulls": []}


def test_ray_listens_only_on_loopback(cluster):
    addresses = {one.laddr for one in psutil.net_connections() if one.status == psutil.CONN_LISTEN}
    assert len(addresses) > 3
    assert [
        one for one in addresses if not ipaddress.ip_address(one.ip.removeprefix("::ffff:")).is_loopback
    ] == []


def test_rays_dashboard_which_asks_the_clouds_is_not_started(cluster):
    commands = [" ".join(one.cmdline()) for one in family(cluster)]
    assert [one for one in commands if "gcs_server" in one]
    assert [one for one in commands if "dashboard/dashboard.py" in one or "ray-dashboard" in one] == []


def test_a_replicas_warning_reaches_the_log_once(cluster):
    assert len([line for line in cluster.log if "quantization" in line]) == 1


def test_a_conversation_returns_to_its_replica(cluster):
    # An odd number of them, or taking turns would bring each back too.
    talks = [[user(f"{number} " * 100)] for number in range(3)]
    lengths = [chat(cluster, talk).json()["usage"]["prompt_tokens"] for talk in talks]
    for talk, length in zip(talks, lengths, strict=True):
        usage = chat(cluster, [*talk, {"role": "assistant", "content": "Yes"}, user("On")]).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= length - 1
        assert status(cluster)["running"] == 0


def test_a_client_that_leaves_stops_its_replica(cluster, brake):
    before = metric(cluster, "live_reply_tokens")
    body = {"prompt": "Go", "stream": True} | LONG
    with brake.applied():
        with cluster.http.stream("POST", "/v1/completions", json=body) as reply:
            lines = reply.iter_lines()
            next(lines)
            until(lambda: metric(cluster, "pool_active") > 0)
        until(lambda: metric(cluster, "pool_active") == 0)
    assert metric(cluster, "live_reply_tokens") - before < LONG["max_tokens"]
    until(lambda: status(cluster)["running"] == 0)


def test_when_a_replica_dies_only_a_stream_that_has_begun_fails(cluster, brake):
    doomed, spared = workers(cluster)
    with ThreadPoolExecutor(6) as pool, brake.applied():
        whole, begun = one_to_each(cluster, pool, "whole", **LONG), begun_on_each(cluster, pool)
        doomed.suspend()
        spared.suspend()
        silent = one_to_each(cluster, pool, "silent", stream=True)
        doomed.parent().kill()
        doomed.kill()
        spared.resume()
    assert [one.result().json()["usage"]["completion_tokens"] for one in whole] == [LONG["max_tokens"]] * 2
    assert [ending(one.result().text) for one in silent] == ["[DONE]"] * 2
    error, done = sorted((ending(one.result()) for one in begun), key=len, reverse=True)
    assert done == "[DONE]"
    assert "died in the middle of the reply" in json.loads(error)["error"]["message"]
    assert eventually(lambda: metric(cluster, "pool_tokens") == 2 * 32768, 120)  # A new replica must start.


def ending(stream):
    frames = re.findall("^data: (.*)", stream, re.MULTILINE)
    return next((frame for frame in frames if frame.startswith('{"error"')), frames[-1])
