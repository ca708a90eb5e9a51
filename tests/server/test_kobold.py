"""KoboldAI's and KoboldCpp's routes, as SillyTavern and Lite use them."""

import asyncio
import base64
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from corral.apis.common.errors import HttpError
from corral.apis.kobold.convert import ALPACA, TurnMarkers
from corral.apis.kobold.protocol import GenerateRequest
from corral.apis.kobold.stream import KoboldWriter
from corral.config.options import Options
from corral.core.errors import WorkerError
from corral.core.events import Delta, Done, Started
from corral.core.requests import Generate
from corral.server.abort import KEPT_GENERATIONS, AbortRegistry
from tests import multimodal, tiny
from tests.server.raw import TAVERN, events, force
from tests.serving import serving

GENERATE, STREAM = "/api/v1/generate", "/api/extra/generate/stream"
LITE_EVENT = re.compile(r"event: message\ndata: (.*)\n\n")
# On a real model this request runs long enough to be polled and aborted. Its text is too random for drafts to hurry it.
ENDLESS = {"model": "smol", "prompt": "Count: 1, 2,", "max_length": 1500, "ban_eos_token": True}
ENDLESS |= {"temperature": 5, "top_k": 100, "top_p": 1, "min_p": 0}

SHARED = {"max_context_length": 4096, "max_length": 30, "rep_pen": 1.07, "rep_pen_range": 360, "min_p": 0}
SHARED |= {"rep_pen_slope": 0.7, "temperature": 0.75, "tfs": 1, "top_a": 0, "top_k": 100, "top_p": 0.92}
SHARED |= {"typical": 1, "sampler_order": [6, 0, 1, 3, 4, 2, 5], "use_default_badwordsids": False}
CLASSIC = SHARED | dict.fromkeys(("use_story", "use_memory", "use_authors_note", "use_world_info"), False)
CLASSIC |= {"singleline": False, "mirostat": 0, "mirostat_eta": 0.1, "mirostat_tau": 5, "sampler_seed": -1}
LITE = SHARED | {"n": 1, "memory": "", "trim_stop": True, "genkey": "KCPP9485", "dynatemp_range": 0}
LITE |= {"dynatemp_exponent": 1, "smoothing_factor": 0, "nsigma": 0, "banned_tokens": [], "quiet": True}
LITE |= {"render_special": False, "logprobs": False, "replace_instruct_placeholders": True}
LITE |= {"presence_penalty": 0, "logit_bias": {}, "bypass_eos": False, "adaptive_target": -1}


def ask(http, **body):
    response = http.post(GENERATE, json={"prompt": "Hi"} | body)
    assert response.status_code == 200, response.text
    return response.json()


def result(http, **body):
    return ask(http, **body)["results"][0]


def both_ways(http, **body):
    """Check that the whole and the streamed reply agree, and return their text and finish reason."""
    whole, stream = result(http, **body), http.post(STREAM, json={"prompt": "Hi"} | body).text
    assert not LITE_EVENT.sub("", stream)
    *earlier, last = chunks = events(stream)
    assert {chunk["finish_reason"] for chunk in earlier} <= {None}
    reported = "".join(chunk["token"] for chunk in chunks), last["finish_reason"]
    assert reported == (whole["text"], whole["finish_reason"])
    return reported


def prompt_of(http, **body):
    """Return the prompt as the model got it."""
    return result(http, echo=True, max_length=0, **body)["text"]


def so_far(http, **key):
    return http.post("/api/extra/generate/check", json=key).json()["results"][0]["text"]


def until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/api/v1/model", {"result": "koboldcpp/dense"}),
        ("/api/latest/model/", {"result": "koboldcpp/dense"}),
        ("/api/v1/info/version", {"result": "1.2.5"}),
        ("/api/v1/config/max_context_length", {"value": 2048}),
        ("/api/extra/true_max_context_length", {"value": 2048}),
        ("/api/v1/config/max_length", {"value": 2048}),
        ("/api/v1/config/soft_prompts_list", {"values": []}),
        ("/api/extra/preloadstory", {}),
        ("/sdapi/v1/sd-models", []),
    ],
)
def test_probes(http, path, expected):
    assert http.get(path).json() == expected


def test_the_version_turns_on_only_what_works(http):
    reported = http.get("/api/extra/version").json()
    assert (reported["result"], reported["version"]) == ("KoboldCpp", "1.104")
    assert {flag for flag, value in reported.items() if value is True} - {"embeddings"} == {"llm", "guidance"}


@pytest.mark.parametrize("body", [CLASSIC, LITE])
def test_the_bodies_of_sillytavern_and_lite(http, body):
    body = body | force("red green blue")
    assert both_ways(http, **body, stop_sequence=["{{[INPUT]}}", ""]) == ("red green blue", "stop")
    assert both_ways(http, **body, stop_sequence=["een bl"]) == ("red gr", "length")
    assert "warning" not in ask(http, **body)


def test_sillytaverns_text_completion_gets_koboldcpps_formulas(http):
    def text(**more):
        body = TAVERN | {"sampler_order": [6, 0, 1, 3, 4, 2, 5], "trim_stop": True, "deterministic": True}
        body |= {"temperature": 0, "presence_penalty": 50, "ignore_eos": True}
        return http.post("/v1/completions", json=body | more).json()["choices"][0]["text"]

    assert text(api_type="koboldcpp") == text(formulas="koboldcpp") != text()


def test_stops_bans_and_lengths(http):
    assert both_ways(http, stop_sequence=["een"], trim_stop=False, **force("red green b"))[0] == "red green"
    assert both_ways(http, singleline=True, **force("red\ngreen"))[0] == "red"
    either = {"grammar": 'root ::= "red green" | "blue"', "temperature": 5, "n": 8}
    assert {one["text"] for one in ask(http, banned_tokens=["RED G"], **either)["results"]} == {"blue"}
    reported = result(http, max_length=3, ban_eos_token=True, temperature=-1, top_k=-5)
    assert (reported["prompt_tokens"], reported["completion_tokens"], reported["finish_reason"]) == (
        3,
        3,
        "length",
    )


def test_a_grammar_may_be_a_schema(http):
    schema = {"const": {"a": 1}}
    converted = http.post("/api/extra/json_to_grammar", json={"schema": schema}).json()["result"]
    for grammar in (schema, converted):
        assert json.loads(result(http, grammar=grammar, max_length=99)["text"]) == {"a": 1}


def test_a_long_prompt_loses_its_start_and_keeps_its_memory(http):
    body = {"memory": "KEEP.", "prompt": "x" * 3000 + "END", "max_context_length": 100, "max_length": 20}
    reply = ask(http, echo=True, **body, **force("!"))
    assert reply["results"][0]["text"] == "KEEP." + "x" * 71 + "END!"
    assert "cut from 3009 to 80 tokens" in reply["warning"]
    assert "cut from" in events(http.post(STREAM, json=body).text)[-1]["warning"]


def test_a_negative_prompt_steers(http):
    body = {"temperature": 0, "max_length": 12, "ban_eos_token": True}
    assert result(http, negative_prompt="red", guidance_scale=20, **body) != result(http, **body)


def test_ignored_fields_get_a_warning(http):
    assert "use_story, frmttriminc" in ask(http, use_story=True, frmttriminc=True, max_length=1)["warning"]


def test_placeholders_become_the_models_markers(http):
    turns = [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")]
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = http.post("/apply-template", json={"messages": messages}).json()["prompt"]
    bare = "{{[INPUT]}}U{{[OUTPUT]}}A{{[INPUT]}}V{{[OUTPUT]}}"
    ended = "{{[INPUT]}}U{{[INPUT_END]}}{{[OUTPUT]}}A{{[OUTPUT_END]}}{{[INPUT]}}V{{[INPUT_END]}}{{[OUTPUT]}}"
    assert prompt_of(http, memory="{{[SYSTEM]}}S", prompt=bare) == expected
    assert prompt_of(http, memory="{{[SYSTEM]}}S{{[SYSTEM_END]}}", prompt=ended) == expected
    assert prompt_of(http, prompt=bare, replace_instruct_placeholders=False) == bare


@pytest.mark.parametrize(
    ("turns", "with_system", "prompt", "stops"),
    [
        ("<u>_<e>\n<a>_<e>\n<u>_<e>\n<a><t>", "<s>*<e>\n<u>_", "<s>S<e>\n<u>U<e>\n<a><t>", ("<u>", "<a>")),
        ("[I]_[/I]_</s>[I]_[/I]", "[I]*\n\n_[/I]", "[I]S[I]U[/I]", ("[I]", "[/I]")),
        ("<u>_<a>_<e><u>_<a><t>", "*<u>_<a><t>", "S<u>U<a><t>", ("<u>", "<a>")),
        ("Q: _\nA: _\nQ: _\nA:", "*\nQ: _\nA:", "S\nQ: U\nA:", ("Q:", "A:")),
    ],
)
def test_markers_of_each_style(turns, with_system, prompt, stops):
    samples = (text.replace("_", "Quokka7").replace("*", "Wombat3") for text in (turns, with_system))
    markers = TurnMarkers.from_probes(*samples)
    assert "".join(markers.replace_in_prompt("{{[SYSTEM]}}S", "{{[INPUT]}}U{{[OUTPUT]}}")) == prompt
    assert markers.replace_in_stops(["{{[INPUT]}}", "{{[OUTPUT]}}"]) == stops


def test_placeholders_do_not_turn_reasoning_on(tmp_path):
    template = "{% if enable_thinking %}<|think|>{% endif %}" + tiny.CHATML
    with serving(tiny.write(tmp_path / "thinker.gguf", template=template), "--threads", 1) as server:
        prompt = prompt_of(server.http, prompt="{{[SYSTEM]}}S{{[INPUT]}}U{{[OUTPUT]}}")
    assert prompt.startswith("<|im_start|>system\nS")


def test_a_placeholder_that_stands_for_nothing_is_no_stop():
    assert ALPACA.replace_in_stops(["{{[INPUT_END]}}", "\n"]) == ("\n",)


def test_images_reach_the_model_and_survive_truncation_of_a_long_prompt(equipped):
    def logprob(seed):
        image = base64.b64encode(multimodal.noise(seed)).decode()
        body = {"prompt": "x" * 500, "max_context_length": 100, "max_length": 1, "logprobs": True}
        return result(equipped, images=[image], **body, **force("a"))["logprobs"]["token_logprobs"]

    assert equipped.get("/api/extra/version").json()["vision"] is True
    assert logprob(0) == pytest.approx(logprob(0), abs=1e-3)
    assert logprob(0) != pytest.approx(logprob(1), abs=1e-3)


def test_logprobs_and_perf_describe_the_last_reply(http):
    before = http.get("/api/extra/perf").json()["total_gens"]
    reported = result(http, genkey="scored", logprobs=True, stop_sequence=["!"], **force("ab!c"))["logprobs"]
    assert (reported["tokens"], reported["text_offset"]) == (["a", "b", "!"], [0, 1, 2])
    assert len(reported["content"][0]["top_logprobs"]) == 5
    assert http.post("/api/extra/last_logprobs", json={"genkey": "scored"}).json() == {"logprobs": reported}
    assert http.post("/api/extra/last_logprobs", json={"genkey": "other"}).json() == {"logprobs": None}
    perf = http.get("/api/extra/perf").json()
    assert (perf["total_gens"] - before, perf["last_token_count"], perf["stop_reason"]) == (1, 3, 2)


def test_the_last_seed_gives_the_same_reply_again(http):
    body = {"temperature": 2, "max_length": 20, "ban_eos_token": True, "deterministic": True}
    first = result(http, sampler_seed=0, **body)
    seed = http.get("/api/extra/perf").json()["last_seed"]
    assert result(http, sampler_seed=seed, **body) == first != result(http, sampler_seed=0, **body)


def test_tokens_are_counted_and_decoded(http):
    counted = http.post("/api/extra/tokencount", json={"prompt": "red é"}).json()
    plain = http.post("/api/extra/tokenize", json={"prompt": "red é", "special": False}).json()
    assert (counted["value"], counted["ids"][1:]) == (5, plain["ids"])
    assert http.post("/api/extra/detokenize", json=plain).json() == {"result": "red é", "success": True}


def test_embeddings_come_from_a_served_embedder(http):
    named = http.post("/v1/embeddings", json={"model": "embedder", "input": ["a cat"]}).json()
    given = http.post(
        "/api/extra/embeddings", json={"model": "kcpp", "input": ["a cat", "cat " * 900]}
    ).json()
    assert given["data"][0]["embedding"] == pytest.approx(named["data"][0]["embedding"], abs=1e-3)
    assert "1 of 2 inputs were cut" in given["warning"]
    assert http.get("/api/extra/version").json()["embeddings"] is True


def test_an_abort_stops_only_the_request_with_its_key(http):
    with ThreadPoolExecutor() as executor:
        mine = executor.submit(ask, http, genkey="mine", **ENDLESS)
        other = executor.submit(http.post, STREAM, json=ENDLESS | {"genkey": "other"})
        until(lambda: so_far(http, genkey="mine") and so_far(http, genkey="other"))
        for stranger in ({}, {"genkey": "third"}):
            assert http.post("/api/extra/abort", json=stranger).json() == {
                "success": "false",
                "done": "false",
            }
        assert so_far(http, genkey="third") == ""
        assert http.post("/api/extra/abort", json={"genkey": "mine"}).json() == {
            "success": "true",
            "done": "true",
        }
        [cut], length = mine.result()["results"], len(so_far(http, genkey="other"))
        until(lambda: len(so_far(http, genkey="other")) > length)
        http.post("/api/extra/abort", json={"genkey": "other"})
    assert (cut["text"], "aborted" in mine.result()["warning"]) == (so_far(http, genkey="mine"), True)
    assert 0 < cut["completion_tokens"] < 1500
    chunks = events(other.result().text)
    assert "".join(chunk["token"] for chunk in chunks) == so_far(http, genkey="other")
    assert chunks[-1]["finish_reason"] == "length"
    until(lambda: not any(model["running"] for model in http.get("/corral/models").json()["models"]))


def test_an_aborted_reply_still_says_that_its_prompt_was_cut(http):
    with ThreadPoolExecutor() as executor:
        reply = executor.submit(ask, http, genkey="long", **ENDLESS | {"prompt": "x" * 3000})
        until(lambda: so_far(http, genkey="long"))
        http.post("/api/extra/abort", json={"genkey": "long"})
    assert all(words in reply.result()["warning"] for words in ("prompt was cut", "aborted"))


def test_a_tenant_can_neither_abort_nor_read_anothers_request(equipped):
    def as_other(path, **body):
        return equipped.post(path, json=body, headers={"Authorization": "Bearer theirs"}).json()

    with ThreadPoolExecutor() as executor:
        mine = executor.submit(ask, equipped, genkey="same", n=64, ban_eos_token=True, logprobs=True)
        until(lambda: so_far(equipped, genkey="same"))
        assert as_other("/api/extra/abort", genkey="same")["success"] == "false"
        assert as_other("/api/extra/abort")["success"] == "false"
        assert as_other("/api/extra/generate/check", genkey="same") == {"results": [{"text": ""}]}
        assert as_other("/api/extra/last_logprobs", genkey="same") == {"logprobs": None}
        assert equipped.post("/api/extra/abort").json()["success"] == "true"
    assert len(mine.result()["results"]) == 64
    assert equipped.get("/api/extra/version").json()["protected"] is True


def test_a_bodiless_abort_stops_sillytaverns_text_completion(http):
    body = ENDLESS | {"stream": True, "stream_options": {"include_usage": True}}
    with http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        assert http.post("/api/extra/abort").json()["success"] == "true"
        rest = "\n".join(lines)
    *_, last, usage = events(rest)
    assert (last["choices"][0]["finish_reason"], rest.strip().endswith("[DONE]")) == ("length", True)
    assert 0 < usage["usage"]["completion_tokens"] < 1500


def test_a_client_that_leaves_is_no_longer_running(http):
    with http.stream("POST", STREAM, json=ENDLESS) as response:
        lines = response.iter_lines()
        next(lines)
        assert http.get("/api/extra/perf").json()["idle"] == 0
    until(lambda: http.get("/api/extra/perf").json()["idle"])


def test_an_abort_before_the_start_still_gives_a_whole_reply():
    runs = AbortRegistry()

    async def queued(request, closed):
        assert runs.abort("key") and closed.cancelled()
        yield Done(cancelled=True)

    async def follow():
        return [event async for event in runs.watch("key")(queued, Generate(["Hi"], Options()))]

    reported = asyncio.run(follow())
    assert [type(event) for event in reported] == [Started, Delta, Done]
    assert KoboldWriter(GenerateRequest()).whole(reported)["results"][0]["text"] == ""


@pytest.mark.parametrize("others_key", ["", "theirs"])
@pytest.mark.parametrize("own_key", ["", "mine"])
@pytest.mark.parametrize("ending", ["finished", "left"])
def test_a_late_or_repeated_abort_without_a_key_spares_another_users_reply(
    monkeypatch, ending, own_key, others_key
):
    runs, clock = AbortRegistry(), SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr("corral.server.abort.time", clock)

    async def reply(*_):
        yield Started()
        yield Done()

    async def begin(genkey):
        await anext(events := runs.watch(genkey)(reply, Generate(["Hi"], Options())))
        return events, runs.running[-1].abort

    async def play():
        (theirs, their_abort), (mine, _) = await begin(others_key), await begin(own_key)
        if ending == "finished":
            assert [type(event) async for event in mine] == [Done]
        await mine.aclose()
        for _ in range(2):
            runs.abort("")
        assert not their_abort.cancelled()
        clock.monotonic = lambda: 106
        assert runs.abort("") and their_abort.cancelled()
        await theirs.aclose()
        _next, next_abort = await begin("")  # The stream that was closed after its abort waits for no other.
        assert runs.abort("") and next_abort.cancelled()

    asyncio.run(play())


def test_only_the_latest_replies_are_kept(http):
    for number in range(KEPT_GENERATIONS + 1):
        ask(http, genkey=f"key {number}", **force("red"))
    assert (so_far(http, genkey="key 0"), so_far(http, genkey="key 1")) == ("", "red")
    ask(http, **force("blue"))
    assert http.get("/api/extra/generate/check").json() == {"results": [{"text": "blue"}]}


def test_lite_can_read_a_heartbeat_and_a_failure():
    writer = KoboldWriter(GenerateRequest())
    for frame in (writer.heartbeat(), writer.failure(HttpError.of(WorkerError("It ended.")))):
        assert json.loads(LITE_EVENT.fullmatch(frame.decode())[1])["token"] == ""


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (GENERATE, {"grammar": "{no"}, 400, "not valid JSON"),
        (GENERATE, {"top_p": "high"}, 400, "top_p"),
        (GENERATE, {"audio": ["AAAA"]}, 400, "audio is not supported"),
        (GENERATE, {"images": ["AAAA"]}, 400, "cannot see images"),
        (STREAM, {"n": 2}, 400, "one reply"),
        (GENERATE, {"model": "koboldcpp/nobody"}, 404, "'nobody'"),
        ("/api/extra/detokenize", {"ids": [99999]}, 400, "99999"),
        ("/sdapi/v1/txt2img", {}, 501, "images"),
        ("/api/extra/tts", {}, 501, "speech"),
        ("/api/extra/nothing", {}, 404, "no such route"),
    ],
)
def test_errors_are_where_sillytavern_shows_them(http, path, body, status, words):
    response = http.post(path, json=body)
    assert (response.status_code, words in response.json()["detail"]["msg"]) == (status, True), response.text


def test_a_stop_that_closes_its_stream_and_then_aborts_spares_another_users_reply(http):
    with http.stream("POST", STREAM, json=ENDLESS) as other:
        others_lines = other.iter_lines()
        next(others_lines)
        with http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as mine:
            next(mine.iter_lines())
        until(lambda: http.get("/api/extra/perf").json()["queue"] == 0)
        assert http.post("/api/extra/abort").json()["success"] == "true"
        length = len(so_far(http))
        until(lambda: len(so_far(http)) > length + 100)
