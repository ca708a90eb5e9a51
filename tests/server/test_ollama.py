"""Requests to a model, through Ollama's own client."""

import json
import math

import ollama
import pytest

from tests import multimodal, scripted, tiny
from tests.server.weather import OSLO
from tests.serving import serving

GREEDY = {"temperature": 0, "num_predict": 6, "ignore_eos": True}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": OSLO}}


@pytest.fixture(scope="module")
def client(server):
    with ollama.Client(server.url, trust_env=False) as client:
        yield client


def user(text, **more):
    return [{"role": "user", "content": text, **more}]


def post(server, route, **body):
    reply = server.http.post(f"/api/{route}", json={"model": "dense", "stream": False} | body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def prompt_of(server, **body):
    """Return the prompt as the model got it."""
    return post(server, "generate", options={"echo": True, "num_predict": 0}, **body)["response"]


def test_a_stream_is_the_whole_reply_in_lines_with_the_totals_last(server, client):
    whole = client.generate("dense:latest", "abc", options=GREEDY)
    *pieces, last = client.generate("dense", "abc", options=GREEDY, stream=True)
    assert "".join(piece.response for piece in pieces) == whole.response != ""
    assert not any(piece.done for piece in pieces)
    assert client.chat("dense", user("abc"), options=GREEDY).message.content == whole.response
    for end in (whole, last):
        assert (end.done, end.done_reason, end.eval_count) == (True, "length", 6)
        assert end.total_duration >= end.load_duration + end.prompt_eval_duration + end.eval_duration - 3
        assert len(end.context) == end.prompt_eval_count + 6
    unasked = server.http.post("/api/chat", json={"messages": user("abc"), "options": GREEDY})
    assert unasked.headers["content-type"] == "application/x-ndjson"
    assert all(json.loads(line)["message"]["role"] == "assistant" for line in unasked.text[:-1].split("\n"))


def test_generate_builds_the_prompt_as_ollama_does(server):
    turn = "<|im_start|>user\nabc<|im_end|>\n<|im_start|>assistant\n"
    assert prompt_of(server, prompt="abc") == turn
    assert prompt_of(server, prompt="abc", system="Be") == f"<|im_start|>system\nBe<|im_end|>\n{turn}"
    assert prompt_of(server, prompt="abc", raw=True) == "abc"
    template = "[{{ .System }}] {{ .Prompt }} -> {{ .Response }} end"
    assert prompt_of(server, prompt="abc", system="Be", template=template) == "[Be] abc -> "
    assert prompt_of(server, prompt="abc", template="{% 1 + 1 %}{{ .Prompt }}") == "{% 1 + 1 %}abc"
    assert (
        tiny.IM_END
        in post(server, "generate", prompt="<|im_end|>", template="{{.Prompt}}", options=GREEDY)["context"][
            :2
        ]
    )
    assert "context" not in post(server, "generate", prompt="abc", raw=True, options=GREEDY)


def test_context_continues_a_conversation_and_loses_its_oldest_turns(server, client):
    first = client.generate("scripted", "abc")
    second = client.generate("scripted", "wxyz", context=first.context)
    assert second.context[: len(first.context)] == first.context
    assert second.context.count(first.context[0]) == 1
    assert second.response == "Hello there."
    long = post(
        server, "generate", model="scripted", prompt="q", context=first.context * 9, options={"num_ctx": 128}
    )
    assert "was cut" in long["warning"]
    assert len(first.context) < long["prompt_eval_count"] < 128


def test_reasoning_is_set_apart_or_turned_off(client):
    for think in (None, True, "high"):
        message = client.chat("scripted", user("Think"), think=think).message
        assert (message.thinking, message.content) == ("Let me see.", "Hello there.")
    pieces = list(client.generate("scripted", "Think", think=True, stream=True))
    assert "".join(piece.thinking or "" for piece in pieces) == "Let me see."
    assert client.chat("scripted", user("Think"), think=False).message.thinking is None


@pytest.mark.parametrize("stream", [False, True])
def test_calls_arrive_whole_and_their_results_go_back(client, stream):
    reply = client.chat("scripted", user("Compare"), tools=[WEATHER], stream=stream)
    parts = list(reply) if stream else [reply]
    (message,) = [part.message for part in parts if part.message.tool_calls]
    assert [call.function.arguments for call in message.tool_calls] == [{"city": "Oslo"}] * 2
    assert parts[-1].done_reason == "stop"
    results = [{"role": "tool", "tool_name": "weather", "content": "Sun"}] * 2
    answer = client.chat("scripted", [*user("Compare"), message, *results], tools=[WEATHER])
    assert answer.message.content == "It is sunny."


def test_a_result_finds_its_call_by_the_tools_name(server):
    calls = [{"id": f"call_{name}", "function": {"name": name, "arguments": {}}} for name in ("one", "two")]
    results = [{"role": "tool", "tool_name": name, "content": name.upper()} for name in ("two", "one")]
    history = [*user("abc"), {"role": "assistant", "tool_calls": calls}, *results]
    prompt = post(server, "chat", messages=history, options={"echo": True, "num_predict": 0})["message"][
        "content"
    ]
    assert prompt.index("ONE") < prompt.index("TWO")


def test_the_clients_own_schema_for_a_union_is_repaired(client):
    def weather(city: int | str):
        """Looks outside."""

    shown = client.chat("dense", user("abc"), tools=[weather], options={"echo": True, "num_predict": 0})
    assert '["integer", "string"]' in shown.message.content


def test_a_call_that_is_cut_short_is_left_out_with_a_warning(server):
    tool = {"function": {"name": "weather", "parameters": {"type": "object"}}}
    reply = post(
        server, "chat", model="scripted", messages=user("Ramble"), tools=[tool], options={"num_predict": 1}
    )
    assert (reply["done_reason"], "tool_calls" in reply["message"]) == ("length", False)
    assert "weather was cut short" in reply["warning"]


def test_formats_and_logprobs(client):
    assert json.loads(client.chat("dense", user("abc"), format=OSLO).message.content)["city"] == "Oslo"
    assert client.generate("dense", "abc", format="json", options=GREEDY).response.lstrip()[0] == "{"
    assert client.generate("scripted", "abc", format="").response == "Hello there."
    whole = client.generate("dense", "abc", options=GREEDY, logprobs=True, top_logprobs=2).logprobs
    assert [(len(one.top_logprobs), one.logprob < 0) for one in whole] == [(2, True)] * 6
    pieces = client.generate("dense", "abc", options=GREEDY, logprobs=True, stream=True)
    assert [one.token for piece in pieces for one in piece.logprobs or ()] == [one.token for one in whole]


def test_num_ctx_truncates_with_a_warning_and_never_reloads(server):
    def pid():
        return next(
            one["pid"] for one in server.http.get("/corral/models").json()["models"] if one["name"] == "dense"
        )

    history = [*user("x" * 100), {"role": "assistant", "content": "y" * 100}] * 3 + user("abc")
    assert "warning" not in post(server, "chat", messages=history, options=GREEDY | {"num_ctx": 2048})
    before = pid()
    small = post(server, "chat", messages=history, options=GREEDY | {"num_ctx": 300})
    assert (small["prompt_eval_count"] < 300, "was cut" in small["warning"]) == (True, True)
    raw = post(server, "generate", prompt="x" * 3000, raw=True, options=GREEDY)
    assert (raw["eval_count"], "was cut from 3001" in raw["warning"]) == (6, True)
    large = post(server, "chat", messages=history, options=GREEDY | {"num_ctx": 9000, "num_gpu": 3, "new": 1})
    assert "context of 2048" in large["warning"]
    assert "cannot change num_gpu" in large["warning"]
    assert pid() == before


def test_embeddings(server, client):
    reply = client.embed("embedder", ["a cat", "a dog"])
    assert [round(math.hypot(*vector), 4) for vector in reply.embeddings] == [1, 1]
    assert reply.prompt_eval_count == 8
    (short,) = client.embed("embedder", "a cat", dimensions=8).embeddings
    assert (len(short), round(math.hypot(*short), 4)) == (8, 1)
    old = client.embeddings("embedder", "a cat").embedding
    assert math.hypot(*old) > 1.5
    assert [value / math.hypot(*old) for value in old] == pytest.approx(reply.embeddings[0], abs=0.01)
    assert "1 of 1 inputs were cut" in post(server, "embed", model="embedder", input="cat " * 3000)["warning"]
    assert client.embed("embedder", []).embeddings == client.embeddings("embedder", "").embedding == []


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("generate", {"model": "nothing", "keep_alive": 0}, 404, "'nothing'"),
        ("show", {"model": "", "name": "page"}, 500, "page.gguf is an HTML page"),
        ("generate", {"prompt": "x" * 3000, "raw": True, "truncate": False}, 400, "3001 tokens"),
        ("embed", {"model": "embedder", "input": "cat " * 3000, "truncate": False}, 400, "3002 tokens"),
        ("generate", {"prompt": "a", "options": {"top_k": "many"}}, 400, "options.top_k"),
        ("generate", {"prompt": "a", "think": "hard"}, 400, "think: give true"),
        ("generate", {"prompt": "a", "format": "xml"}, 400, "format"),
        ("generate", {"prompt": "a", "raw": True, "system": "b"}, 400, "raw mode"),
        ("generate", {"prompt": "a", "template": "{{ if .Prompt }}"}, 400, "has no `end`"),
        ("generate", {"prompt": "a", "context": [10**9]}, 400, "1000000000"),
        ("generate", {"prompt": "a", "suffix": "b"}, 400, "filling in the middle"),
        ("generate", {"prompt": "[img-1]", "raw": True, "images": ["AAAA"]}, 400, "[img-1]"),
        ("chat", {"messages": [{"role": "robot", "content": "a"}]}, 400, "role"),
        ("copy", {"source": "", "destination": "a"}, 400, "source"),
        ("push", {}, 501, "no registry"),
        ("blobs/sha256:00", {}, 501, "--models-dir"),
        ("me", {}, 404, "no such route"),
    ],
)
def test_errors_have_ollamas_shape_before_any_stream(server, route, body, status, words):
    reply = server.http.post(f"/api/{route}", json=body)
    assert (reply.status_code, words in reply.json()["error"]) == (status, True), reply.text


def test_images_a_suffix_and_a_model_without_a_template(tmp_path, monkeypatch):
    scripted.write(tmp_path / "seer.gguf")
    (tmp_path / "seer.yaml").write_text("name: eyes\nmodel: seer.gguf\nmmproj: lens.bin\n")
    multimodal.write_projector(tmp_path / "lens.bin")
    add_tokenizer = tiny.add_tokenizer

    def with_marks(writer):
        add_tokenizer(writer)
        for token, name in enumerate(["pre", "suf", "mid"], 10):
            writer.add_uint32(f"tokenizer.ggml.fim_{name}_token_id", token)

    monkeypatch.setattr(tiny, "add_tokenizer", with_marks)
    tiny.write(tmp_path / "coder.gguf", template=None)
    picture = [multimodal.noise()]
    with (
        serving("--models-dir", tmp_path, "--threads", 1) as server,
        ollama.Client(server.url, trust_env=False) as client,
    ):
        assert {"vision", "thinking", "tools"} <= {*client.show("eyes").capabilities}
        plain = client.generate("eyes", "abc").prompt_eval_count
        seen = client.generate("eyes", "abc", images=picture)
        assert (
            client.chat("eyes", user("abc", images=picture)).prompt_eval_count
            == seen.prompt_eval_count
            > plain
        )
        assert client.generate("eyes", "more", context=seen.context).response == "Hello there."
        counts = [
            client.generate("eyes", text, raw=True, images=picture, options=GREEDY).prompt_eval_count
            for text in ("qq", "q[img-0]q")
        ]
        assert counts == [seen.prompt_eval_count - plain + 3] * 2

        assert client.show("coder").capabilities == ["completion", "insert"]
        assert prompt_of(server, model="coder", prompt="abc") == "abc"
        assert (
            "system"
            in post(server, "generate", model="coder", prompt="a", system="b", options=GREEDY)["warning"]
        )
        filled = client.generate("coder", "q", suffix="z", options=GREEDY)
        assert filled.context[1:6:2] == [10, 11, 12]
        openai = server.openai.completions.create(model="coder", prompt="q", suffix="z", extra_body=GREEDY)
        assert (openai.choices[0].text, openai.usage.prompt_tokens) == (filled.response, 6)
