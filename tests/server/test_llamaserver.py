"""llama-server's own routes. The expected keys are those that it gave for the same requests."""

import base64
from itertools import accumulate

import pytest

from corral.server.abort import LineScanner
from tests import multimodal, tiny
from tests.server.raw import TAVERN, events, force

RESULT = {"index", "content", "tokens", "id_slot", "stop", "model", "tokens_predicted", "tokens_evaluated"}
RESULT |= {"generation_settings", "prompt", "has_new_line", "truncated", "stop_type", "stopping_word"}
RESULT |= {"tokens_cached", "timings"}
CHUNK = {"index", "content", "tokens", "stop", "id_slot", "tokens_predicted", "tokens_evaluated"}
TIMINGS = {"cache_n"} | {
    f"{part}_{unit}" for part in ("prompt", "predicted") for unit in ("n", "ms", "per_token_ms", "per_second")
}
RED = tiny.TOKENS.index("red")


def post(http, path="/completion", **body):
    response = http.post(path, json=body)
    assert response.status_code == 200, response.text
    return events(response.text) if body.get("stream") else response.json()


def both_ways(http, **body):
    body = {"prompt": "Hi"} | body
    whole, (*chunks, last) = post(http, **body), post(http, stream=True, **body)
    assert "".join(chunk["content"] for chunk in (*chunks, last)) == whole["content"]
    assert all(last[key] == whole[key] for key in ("stop_type", "stopping_word", "stop", "truncated"))
    return whole


def test_a_reply_has_llama_servers_shape(http):
    body = {"prompt": "red", "n_predict": 2, "top_k": 7, **force("abc")}
    whole, stream = (
        post(http, return_tokens=True, **body),
        http.post("/completion", json=body | {"stream": True}),
    )
    *chunks, last = events(stream.text)
    assert (whole.keys(), last.keys(), chunks[0].keys()) == (RESULT, RESULT, CHUNK)
    assert whole["timings"].keys() == TIMINGS
    assert "[DONE]" not in stream.text
    assert whole["tokens"] == [token for chunk in chunks for token in chunk["tokens"]]
    expected = {"content": "ab", "prompt": "<s>red", "stop_type": "limit", "truncated": False}
    assert (
        whole.items()
        >= (expected | {"tokens_predicted": 2, "tokens_evaluated": 2, "tokens_cached": 3}).items()
    )
    assert whole["generation_settings"].items() >= {"top_k": 7, "n_predict": 2, "temperature": 0.8}.items()


def test_response_fields_that_do_not_exist_give_nothing(http):
    assert post(http, prompt="Hi", n_predict=1, response_fields=["nothing"]) == {}


def test_each_way_to_stop(http):
    assert both_ways(http, stop=["blue sky"], **force("red green blue"))["stop_type"] == "eos"
    word = both_ways(http, stop=["een bl"], **force("red green blue"))
    assert (word["content"], word["stop_type"], word["stopping_word"]) == ("red gr", "word", "een bl")
    full = both_ways(http, prompt="x" * 2040, **force("y" * 20))
    assert (full["stop_type"], full["truncated"]) == ("limit", True)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ([RED], ["red"]),
        (["a", RED, "b"], ["<s>aredb"]),
        (["a", "b"], ["<s>a", "<s>b"]),
        ([[RED], "b", {"prompt_string": "c"}], ["red", "<s>b", "<s>c"]),
    ],
)
def test_each_form_of_prompt(http, prompt, expected):
    replies = post(http, prompt=prompt, n_cmpl=2, n_predict=1)
    assert [reply["prompt"] for reply in replies] == [text for text in expected for _ in range(2)]
    assert [reply["index"] for reply in replies] == list(range(2 * len(expected)))


def test_sillytaverns_body(http):
    samplers = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]
    body = TAVERN | {"api_type": "llamacpp", "samplers": [*samplers, "adaptive_p"], "cache_prompt": True}
    body |= {
        "logit_bias": [[tiny.MARKER, False]],
        "n_probs": 10,
        "logprobs": 10,
        "n": 1,
        "dry_multiplier": 0.8,
    }
    reply = both_ways(http, **body, **force("red green blue"))
    assert (reply["content"], reply["generation_settings"]["dry_penalty_last_n"]) == ("red green", 0)
    first = reply["completion_probabilities"][0]
    assert (first.keys(), len(first["top_logprobs"])) == (
        {"id", "token", "bytes", "logprob", "top_logprobs"},
        10,
    )


def test_the_largest_seed_is_a_new_one_each_time(http):
    def texts(seed):
        body = {"prompt": "Hi", "seed": seed, "n_predict": 20, "ignore_eos": True, "deterministic": True}
        return {post(http, temperature=2, **body)["content"] for _ in range(2)}

    assert (len(texts(0)), len(texts(2**32 - 1))) == (1, 2)


@pytest.mark.parametrize("usage", [False, True])
@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_openais_replies_have_timings(http, path, usage):
    body = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}], "n": 2, **force("abc")}
    whole = post(http, path, **body)
    *chunks, last = post(http, path, stream=True, stream_options={"include_usage": usage}, **body)
    assert not any("timings" in chunk for chunk in chunks)
    assert bool(last["choices"]) != usage
    for timings in (whole["timings"], last["timings"]):
        assert (
            timings["cache_n"] + timings["prompt_n"] + timings["predicted_n"]
            == whole["usage"]["total_tokens"]
        )


@pytest.mark.parametrize(
    ("text", "least", "is_late", "end"),
    [
        ("a\n  b\n c", 2, False, 7),
        ("a\n\t\tb\n\n  c", 2, False, 6),
        ("a\n  b\n ", 2, False, None),
        ("a\nb", 0, False, None),
        ("ab\nc", 0, True, 3),
    ],
)
def test_a_suggestion_ends_in_one_place_however_it_is_cut(text, least, is_late, end):
    for cut in range(len(text)):
        lines, pieces = LineScanner(least), [text[:cut], text[cut:]]
        ends = (lines.end_in(piece, is_late=is_late) for piece in pieces)
        starts = accumulate(map(len, pieces), initial=0)
        assert (
            next((start + at for start, at in zip(starts, ends, strict=False) if at is not None), None) == end
        )


def test_limits_end_a_reply_early(http):
    body = {"prompt": "Hi", "n_probs": 1, "n_predict": 1500}
    indented = both_ways(http, n_indent=2, grammar=r'root ::= "a\n  b\n c" "d"{1400}', **body)
    assert (indented["content"], indented["stop_type"]) == ("a\n  b\n ", "limit")
    late = post(http, t_max_predict_ms=1, grammar=r'root ::= ("abc\n"){350}', n=2, **body)
    assert [reply["content"].endswith("abc\n") and reply["tokens_predicted"] < 1400 for reply in late] == [
        True
    ] * 2


def test_a_truncated_prompt_is_reported_also_when_a_limit_ends_the_reply(http):
    body = {"n_probs": 1, "n_indent": 2, "n_predict": 1500, "grammar": r'root ::= "a\nb" "c"{1400}'}
    replies = post(http, prompt=["Hi", "x" * 3000], truncate=True, **body)
    assert [(reply["content"], reply["truncated"]) for reply in replies] == [("a\n", False), ("a\n", True)]
    assert ["prompt was cut" in reply.get("warning", "") for reply in replies] == [False, True]


def test_infill_takes_llama_vims_body(equipped):
    fields = ["content", "prompt", "timings/prompt_n", "timings/nothing", "truncated"]
    body = {
        "input_prefix": "a",
        "prompt": "b",
        "input_suffix": "c",
        "input_extra": [{"text": "d"}],
        "id_slot": 0,
    }
    body |= {"n_indent": 4, "samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500}
    reply = post(equipped, "/infill", t_max_predict_ms=1000, response_fields=fields, **body, **force("red"))
    assert list(reply) == ["content", "prompt", "timings/prompt_n", "truncated", "warning"]
    assert reply["prompt"].endswith("d<|im_start|>ab</s>c<|marker|>")
    assert (reply["content"], "infill sampler" in reply["warning"]) == ("red", True)


def test_a_prompt_may_hold_images(equipped):
    props = equipped.get("/props").json()
    prompt = {"prompt_string": f"a{props['media_marker']}b"}
    prompt["multimodal_data"] = [base64.b64encode(multimodal.noise()).decode()]
    assert props["modalities"]["vision"] is True
    assert post(equipped, prompt=prompt, n_predict=1)["tokens_evaluated"] > 16


def test_adapters_keep_their_scales_for_every_route(equipped):
    def logprob(**more):
        reply = post(equipped, "/v1/completions", prompt="Hi", logprobs=0, **force("a"), **more)
        return pytest.approx(reply["choices"][0]["logprobs"]["token_logprobs"][0], abs=1e-3)

    def scales():
        return [(adapter["id"], adapter["scale"]) for adapter in equipped.get("/lora-adapters").json()]

    second, both = [{"id": 1, "scale": 0.5}], [{"id": 0, "scale": 1}, {"id": 1, "scale": 1}]
    as_loaded, with_second = logprob(), logprob(lora=second)
    assert scales() == [(0, 1), (1, 1)]
    assert equipped.post("/lora-adapters", json=second).json() == {"success": True}
    assert scales() == [(0, 0), (1, 0.5)]
    assert with_second == logprob().expected != as_loaded
    assert logprob(lora=both).expected == as_loaded
    equipped.post("/lora-adapters", json=both)


def test_tokens_and_their_pieces(http):
    pieces = post(http, "/tokenize", content="red é", with_pieces=True)["tokens"]
    assert [token["piece"] for token in pieces] == ["red", " ", [195], [169]]
    ids = post(http, "/tokenize", content="red é", add_special=True)["tokens"]
    assert ids[1:] == [token["id"] for token in pieces]
    assert post(http, "/detokenize", tokens=ids) == {"content": "<s>red é"}
    assert post(http, "/tokenize", content="<|im_end|>") == {"tokens": [tiny.IM_END]}
    assert len(post(http, "/tokenize", content="<|im_end|>", parse_special=False)["tokens"]) > 1
    assert post(http, "/tokenize") == {"tokens": []}


def test_an_applied_template_is_the_chats_own_prompt(http):
    messages = [{"role": "user", "content": "hi"}]
    prompt = post(http, "/apply-template", messages=messages)["prompt"]
    assert prompt == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    usage = post(http, "/v1/chat/completions", messages=messages, max_tokens=1)["usage"]
    assert post(http, prompt=prompt, n_predict=1)["tokens_evaluated"] == usage["prompt_tokens"]


def test_props_and_health(http, dense):
    props = http.get("/props").json()
    assert (props["chat_template"], props["model_path"]) == (tiny.CHATML, str(dense))
    assert props["default_generation_settings"]["n_ctx"] == props["n_ctx"] == 2048
    assert (props["default_generation_settings"]["params"]["top_k"], props["total_slots"] > 1) == (40, True)
    assert http.get("/v1/health").json() == {"status": "ok"}


def test_props_leaves_an_unloaded_model_asleep_unless_its_settings_have_changed(http):
    def described():
        props = http.get("/props", params={"model": "scripted"}).json()
        return props["n_ctx"], props["is_sleeping"]

    post(http, "/corral/load", model="scripted", settings={"context": 256})
    assert described() == (256, False)
    post(http, "/corral/unload", model="scripted")
    assert described() == (2048, False)
    post(http, "/corral/unload", model="scripted")
    assert described() == (2048, True)


def test_embeddings_in_each_norm(http):
    def vector(norm):
        [item] = post(http, "/embedding", model="embedder", content="a cat", embd_normalize=norm)
        [values] = item["embedding"]
        return values

    raw = vector(-1)
    for norm in (1, 2, 3):
        length = sum(abs(value) ** norm for value in raw) ** (1 / norm)
        assert vector(norm) == pytest.approx([value / length for value in raw], abs=1e-4)
    assert max(map(abs, vector(0))) == pytest.approx(32760)


def test_the_paths_shared_with_localai_go_by_whether_a_model_is_named(equipped):
    assert post(equipped, "/completions", prompt="Hi", **force("a"))["content"] == "a"
    assert (
        post(equipped, "/completions", prompt="Hi", model="coder", **force("a"))["choices"][0]["text"] == "a"
    )
    [native], named = (
        post(equipped, "/embeddings", input="a"),
        post(equipped, "/embeddings", input="a", model="coder"),
    )
    assert native["embedding"] == [named["data"][0]["embedding"]]


@pytest.mark.parametrize("path", ["/rerank", "/reranking", "/v1/reranking"])
def test_rerank_in_both_shapes(http, path):
    body, texts = {"model": "reranker", "query": "Where is Paris?"}, ["Cats purr.", "Paris is in France."]
    [best] = post(http, path, documents=texts, top_n=1, **body)["results"]
    listed = post(http, path, texts=texts, return_text=True, **body)
    assert listed[0] == {
        "index": 1,
        "score": pytest.approx(best["relevance_score"], abs=1e-3),
        "text": texts[1],
    }


@pytest.mark.parametrize("stream", [False, True])
def test_too_long_a_prompt_is_refused_in_the_usual_words(http, stream):
    error = http.post("/completion", json={"prompt": "x" * 3000, "stream": stream}).json()["error"]
    expected = {"code": 400, "type": "exceed_context_size_error", "n_prompt_tokens": 3001, "n_ctx": 2048}
    assert error.items() >= expected.items()
    assert "exceeds the available context size" in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/completion", {"prompt": []}, 400, "prompt: give text"),
        ("/completion", {"prompt": [1.5]}, 400, "prompt: give text"),
        ("/completions", {"prompt": [99999]}, 400, "99999"),
        ("/completions", {"prompt": "a", "top_p": 9}, 400, "top_p"),
        ("/completion", {"prompt": {"prompt_string": "<__media__>"}}, 400, "one for each"),
        ("/completion", {"prompt": "a", "post_sampling_probs": True}, 400, "post_sampling_probs"),
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}, 400, "code model"),
        ("/embedding", {"content": [1, 2]}, 400, "token ids"),
        ("/lora-adapters", [{"id": 3, "scale": 1}], 400, "no adapter 3"),
        ("/lora-adapters", {"id": 0}, 400, "JSON list"),
        ("/slots/0?action=save", {}, 501, "no slots"),
        ("/props", {}, 501, "no properties"),
    ],
)
def test_errors_have_their_status_in_the_body(http, path, body, status, words):
    response = http.post(path, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["code"], words in error["message"]) == (status, status, True), error


@pytest.mark.parametrize("bias", [[["red", 100]], {"red": 100}, {str(tiny.TOKENS.index("red")): 100}])
def test_logit_bias_takes_texts(http, bias):
    reply = http.post("/completion", json={"prompt": "a", "n_predict": 2, "logit_bias": bias})
    assert reply.json()["content"] == "redred"
