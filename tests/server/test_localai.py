"""LocalAI's request fields, routes, flags and environment variables."""

import json
import os

import pytest

from corral.cli.localai import LocalAi
from tests.server.weather import OSLO
from tests.serving import serving

ASK = {"model": "dense", "prompt": "abc", "temperature": 0, "max_tokens": 6}


def test_extensions_count_at_the_top_or_in_their_envelope(server):
    def text(**fields):
        return server.http.post("/v1/completions", json=ASK | fields).json()["choices"][0]["text"]

    fields = {
        "grammar": 'root ::= "xaxb"',
        "cutstrings": ["x"],
        "echo": True,
        "tfz": 0,
        "batch": 8,
        "f16": True,
    }
    assert text(**fields) == text(**{"x-localai-extensions": fields}) == "abcab"
    assert text(grammar='root ::= "q"', echo=None, **{"x-localai-extensions": fields}) == "abcq"
    assert json.loads(text(grammar_json_functions={"oneOf": [OSLO]}, max_tokens=99))["city"] == "Oslo"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"rope_freq_base": 5e5}, "rope_freq_base is not supported"),
        ({"x-localai-extensions": {"backend": "whisper"}}, "backend is not supported"),
        ({"x-localai-extensions": {"tfz": "most"}}, "tfz"),
        ({"x-localai-extensions": [1]}, "must be an object"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, words):
    reply = server.http.post("/v1/completions", json=ASK | fields)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True)


def test_an_edit_applies_the_instruction_to_each_input(server):
    body = {"model": "dense", "instruction": "Fix", "input": ["one", "two"], "echo": True, "max_tokens": 0}
    reply = server.http.post("/v1/edits", json=body).json()
    assert (reply["object"], reply["usage"]["prompt_tokens"] > 0) == ("edit", True)
    assert [
        f"Fix\n\n{text}<" in choice["text"]
        for text, choice in zip(body["input"], reply["choices"], strict=True)
    ] == [True] * 2
    short = server.http.post("/edits", json={"model": "scripted", "instruction": "Fix", "input": "one"})
    assert short.json()["choices"][0]["text"] == "Hello there."


def test_the_other_paths_and_the_probes(server):
    http = server.http
    expected = http.post("/v1/completions", json=ASK).json()["choices"]
    assert http.post("/completions", json=ASK).json()["choices"] == expected
    assert (
        http.post("/v1/engines/dense/completions", json=ASK | {"model": None}).json()["choices"] == expected
    )
    chat = {"model": "scripted", "messages": [{"role": "user", "content": "a"}]}
    assert (
        http.post("/chat/completions", json=chat).json()["choices"][0]["message"]["content"] == "Hello there."
    )
    for path, model in (("/embeddings", "embedder"), ("/v1/engines/embedder/embeddings", None)):
        assert len(http.post(path, json={"model": model, "input": "a"}).json()["data"][0]["embedding"]) == 384
    assert http.get("/models").json() == http.get("/v1/models").json()
    assert [http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
    words = {"model": "dense", "content": "red é"}
    assert http.post("/v1/tokenize", json=words).json() == http.post("/tokenize", json=words).json()
    assert http.post("/responses", json={"model": "scripted", "input": "a"}).json()["status"] == "completed"
    assert http.post("/v1/images/generations", json={}).status_code == 501
    assert "corral pull" in http.post("/models/apply", json={}).json()["error"]["message"]


def test_flags_and_variables_start_the_server_and_corrals_own_come_first(dense):
    env = os.environ | {
        "MODELS_PATH": str(dense.parent),
        "LOCALAI_CONTEXT_SIZE": "256",
        "LOCALAI_THREADS": "2",
        "LOCALAI_GALLERIES": "[]",
        "LOCALAI_GRPC_AUTH_TOKEN": "sesame",
    }
    flags = [
        "--address",
        "127.0.0.1:1",
        "--load-to-memory",
        "dense",
        "--enable-watchdog-idle",
        "--threads",
        1,
    ]
    with serving(*flags, env=env | {"ADDRESS": "not for us", "LOCALAI_API_KEY": "one,two"}) as server:
        assert server.http.get("/models").status_code == 401
        server.http.headers["Authorization"] = "Bearer two"
        (model,) = server.http.get("/corral/models").json()["models"]
    assert (model["name"], model["facts"]["context"], model["facts"]["threads"]) == ("dense", 256, 1)
    assert model["expires_at"]
    assert not server.url.endswith(":1")
    assert "Corral does not read LOCALAI_GALLERIES.\n" in server.log


@pytest.mark.parametrize(
    ("given", "arguments"),
    [
        ({"address": ":9000"}, {"host": "0.0.0.0", "port": 9000}),
        ({"address": "[::1]:0"}, {"host": "::1", "port": 0}),
        ({"single_active_backend": "true"}, {"max_loaded": 1}),
        ({"parallel_requests": "false", "llamacpp_parallel": "4"}, {"parallel": 1}),
        ({"watchdog_idle": "true", "watchdog_idle_timeout": "2m"}, {"keep_alive": 120}),
        ({"watchdog_idle_timeout": "2m", "context_size": "-1"}, {}),
    ],
)
def test_what_each_flag_means(given, arguments):
    assert LocalAi.from_keywords(given).arguments == arguments
