"""Each API reaches an external backend, whatever defaults of its own it adds."""

import json

import pytest

from tests.extras.model_files import PEER, write_model_file
from tests.serving import serving

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model_file(folder, "mirror", "base", backend="peer", options=["whole"])
    with serving("--models-dir", folder, "--external-grpc-backends", f"peer:{PEER}") as server:
        yield lambda route, **body: server.http.post(route, json={"model": "mirror"} | body).json()


def sent(text):
    return json.loads(text)["predict"]


def test_kobold(post):
    usual = {"max_context_length": 2048, "sampler_order": [6, 0, 1, 3, 4, 2, 5], "rep_pen_slope": 0.7}
    for body in ({}, usual):
        assert sent(post("/api/v1/generate", prompt="Hi", **body)["results"][0]["text"])["TopK"] == 100


def test_a_smaller_context_length_is_reported(post):
    reply = post("/v1/completions", prompt="Hi", max_context_length=99)
    assert "not to max_context_length" in json.dumps(reply)


def test_llama_server(post):
    reply = post("/completion", prompt="Hi", top_n_sigma=-1)
    assert sent(reply["content"])["Prompt"] == reply["prompt"] == "Hi"


def test_anthropic(post):
    seen = sent(post("/v1/messages", messages=MESSAGES, max_tokens=5)["content"][0]["text"])
    assert (seen["Messages"], seen["Metadata"]) == (MESSAGES, {"enable_thinking": "false"})


def test_ollama(post):
    assert post("/api/show")["capabilities"][0] == "completion"
    assert (
        sent(post("/api/chat", messages=MESSAGES, stream=False)["message"]["content"])["Messages"] == MESSAGES
    )


def test_ollamas_template_is_used_and_its_context_refused(post):
    reply = post("/api/generate", prompt="Hi", template="Q: {{ .Prompt }} A:", stream=False)
    assert sent(reply["response"])["Prompt"] == "Q: Hi A:"
    assert "cannot honour context" in post("/api/generate", prompt="Hi", context=[1], stream=False)["error"]


def test_what_the_backend_cannot_take_in_a_history_becomes_a_note(post):
    old = {"role": "user", "content": [{"type": "file"}, {"type": "image_url", "image_url": "data:,"}]}
    reply = post("/v1/chat/completions", messages=[old, *MESSAGES], n=2)
    for choice in reply["choices"]:
        notes = sent(choice["message"]["content"])["Messages"][0]["content"]
        assert ("An attachment (file)" in notes, "An image was here" in notes) == (True, True)
    assert "'file', 'image'" in reply["warning"]
    assert "newest message" in post("/v1/chat/completions", messages=[old])["error"]["message"]


@pytest.mark.parametrize("asked", [{"add_generation_prompt": False}, {"logit_bias": {"Hello": -5}}], ids=str)
def test_what_the_protocol_cannot_carry_is_refused(post, asked):
    error = post("/v1/chat/completions", messages=MESSAGES, **asked)["error"]["message"]
    assert ("cannot honour" in error, next(iter(asked)) in error) == (True, True)
