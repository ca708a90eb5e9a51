from concurrent.futures import ThreadPoolExecutor

import pytest

import corral
from tests import tiny
from tests.processes import ENDLESS, eventually, falls_idle, is_working, workers_of

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def test_a_real_model_answers(engine, smol):
    reply = engine.chat(smol, "What is the capital of France?", temperature=0, max_tokens=12)
    assert "Paris" in reply.text


@pytest.mark.parametrize("kind", list(tiny.KINDS))
def test_every_kind_of_model_loads_with_no_settings_and_reuses_a_prompt(tiny_models, kind):
    with corral.Engine() as engine:
        cold, warm = (engine.chat(tiny_models[kind], "abc " * 30, **GREEDY) for _ in range(2))
    assert warm.text == cold.text
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, warm.usage.prompt_tokens - 1)


def test_a_stream_adds_up_to_the_whole_reply(engine, dense):
    whole = engine.complete(dense, "abc", **GREEDY)
    stream = engine.stream_complete(dense, "abc", **GREEDY)
    assert "".join(delta.text for delta in stream) == whole.text == stream.reply.text
    assert stream.reply.usage.completion_tokens == 12


def test_many_threads_each_get_their_own_reply(dense):
    with corral.Engine(threads=1) as engine, ThreadPoolExecutor(80) as threads:
        before = len(workers_of())
        replies = threads.map(
            lambda i: engine.chat(dense, "hi", grammar=f'root ::= "reply {i}"').text, range(160)
        )
        assert list(replies) == [f"reply {i}" for i in range(160)]
        assert len(workers_of()) == before + 1


@pytest.mark.parametrize("way", ["break", "with", "drop"])
def test_leaving_a_stream_cancels_it(engine, smol, way):
    stream = engine.stream_chat(smol, "Tell a story.", **ENDLESS)
    next(stream)
    assert eventually(lambda: is_working(workers_of()))
    if way == "break":
        for _ in stream:
            break
    elif way == "with":
        with stream:
            pass
    else:
        del stream
    assert falls_idle(workers_of())


def test_a_reply_that_fills_the_context_says_so(dense):
    with corral.Engine(context=32) as engine:
        reply = engine.complete(dense, [5] * 30, ignore_eos=True)
        assert (reply.usage.completion_tokens, reply.finish_reason) == (2, "length")
        assert "context of 32" in reply.warning
        assert engine.complete(dense, [5] * 30, ignore_eos=True, max_tokens=2).warning is None
        with pytest.raises(corral.ContextOverflowError, match=r"32 tokens.*32 tokens"):
            engine.complete(dense, [5] * 32)


def test_the_context_length_is_never_set_past_a_table_of_positions(real_model):
    with corral.Engine(context=4096) as engine:
        assert engine.load(real_model("distilbert/distilgpt2")).context == 1024


def test_the_models_own_end_token_stops_the_reply(engine, dense):
    reply = engine.complete(dense, "a", logit_bias={tiny.IM_END: 100})
    assert (reply.text, reply.finish_reason) == ("", "stop")
    assert engine.complete(dense, "a", logit_bias={tiny.IM_END: 100}, **GREEDY).finish_reason == "length"


def test_a_control_token_can_be_a_stop_string(engine, dense):
    bias = {tiny.TOKENS.index("<|im_start|>"): 100}
    reply = engine.complete(dense, "a", logit_bias=bias, stop="<|im_start|>", max_tokens=5)
    assert (reply.text, reply.finish_reason, reply.usage.completion_tokens) == ("", "stop", 1)


def test_deterministic_logits_do_not_depend_on_other_traffic(engine, smol):
    def ask():
        return engine.chat(smol, "Name a colour. " * 20, deterministic=True, logprobs=3, seed=1, max_tokens=6)

    first = ask()
    with engine.stream_chat(smol, "Name a colour. " * 10, n=3, max_tokens=8) as other:
        next(other)
        assert ask() == first


@pytest.mark.parametrize("sentences", [1, 30])
def test_a_repeat_from_the_cache_has_the_very_same_logits(smol, sentences):
    with corral.Engine(context=512) as engine:
        cold, warm = (
            engine.chat(smol, "Name a colour. " * sentences, logprobs=3, **GREEDY) for _ in range(2)
        )
    assert warm.usage.cached_tokens > 0
    assert warm.choices == cold.choices


def test_tokens_come_back_as_the_same_text(engine, smol):
    text = " Héllo,  wörld . 🦩\n<|im_end|>"
    assert engine.detokenize(smol, engine.tokenize(smol, text)) == text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e, m: e.chat(m, "a", temprature=1), "Did you mean 'temperature'"),
        (lambda e, m: e.chat(m, "a", response_format={}), "Give json_schema"),
        (lambda e, m: e.chat(m, "a", context=64), "give it to Engine or load"),
        (lambda e, m: e.complete(m, "a", stream=True), "stream_complete"),
        (lambda e, m: e.chat(m, "a", top_p=2), "top_p: .*less than or equal to 1"),
        (lambda e, m: e.chat(m, "a", temperature=float("nan")), "temperature"),
        (lambda e, m: e.chat(m, "a", logit_bias={10**6: 1}), "not a token of this model"),
        (lambda e, m: e.chat(m, []), "messages is empty"),
        (lambda e, m: e.chat(m, ["a"]), r"messages\[0\] must be"),
        (lambda e, m: e.chat(m, [{"role": "boss", "content": "a"}]), r"messages\[0\].role"),
        (lambda e, m: e.chat(m, [{"role": "user", "content": "a", "name": object()}]), "cannot be sent"),
        (lambda e, m: e.chat(m, "a", seed=10**5000), "cannot be sent"),
        (lambda e, m: e.chat(m, "a", frequency_penalty=-1e300), "frequency_penalty"),
        (lambda e, m: e.chat(None, "a"), "name or a path"),
        (lambda e, m: e.complete(m, [1, -1]), "-1 is not a token"),
        (lambda e, m: e.complete(m, [1, "a"]), "prompt must be"),
        (lambda e, m: e.complete(m, [10**30]), "cannot be sent"),
        (lambda e, m: e.detokenize(m, [10**6]), "not a token"),
        (lambda e, m: e.embed(m, "a"), "only generates text"),
        (lambda e, m: e.rerank(m, "a", ["b"]), "Choose a reranker"),
    ],
)
def test_a_mistake_is_named_and_costs_nothing_else(engine, dense, call, message):
    with pytest.raises(corral.InvalidRequestError, match=message):
        call(engine, dense)
    assert engine.chat(dense, "a", max_tokens=1).usage.completion_tokens == 1


def test_settings_are_checked_at_once():
    with pytest.raises(corral.InvalidRequestError, match="does not fit in a KV cache"):
        corral.Engine(context=4096, kv_tokens=1024)


def test_an_untrusted_name_is_never_a_path(dense):
    with corral.Engine(trust_names=False) as engine:
        with pytest.raises(corral.ModelNotFoundError):
            engine.chat(dense, "a")
        engine.load(dense)
        assert engine.chat("dense", "a", max_tokens=1).usage.completion_tokens == 1


def test_a_name_means_the_same_file_as_it_would_in_a_new_engine(tmp_path, monkeypatch):
    for folder, template in {"a": None, "b": tiny.CHATML}.items():
        (tmp_path / folder).mkdir()
        tiny.write(tmp_path / folder / "m.gguf", template=template)
    with corral.Engine(models_dir=tmp_path / "b") as engine:
        monkeypatch.chdir(tmp_path / "a")
        assert [engine.load(name).kind for name in ("m.gguf", "m")] == ["completion", "chat"]
        monkeypatch.chdir(tmp_path / "b")
        assert engine.load("m.gguf").kind == "chat"


def test_a_stream_can_be_closed_while_another_thread_reads_it(engine, smol):
    stream = engine.stream_chat(smol, "Tell a story.", **ENDLESS)
    next(stream)
    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(list, stream)
        assert eventually(lambda: is_working(workers_of()))
        stream.close()
        assert not any(delta.finish_reason for delta in reading.result())
    assert falls_idle(workers_of())


def test_a_long_chain_of_rules_does_not_end_the_worker(engine, dense):
    grammar = (
        "root ::= r0\n" + "".join(f"r{i} ::= [ab] r{i + 1}\n" for i in range(5000)) + 'r5000 ::= "b" | root'
    )
    assert set(engine.chat(dense, "a", grammar=grammar, max_tokens=4).text) <= {"a", "b"}


def test_a_repeat_rounds_the_same_in_a_kv_cache_with_a_hole_below_its_prefix(smol):
    long = GREEDY | {"max_tokens": 30}
    with corral.Engine(kv_tokens=512, cache_disk=0) as engine:
        engine.complete(smol, "Cats are", **GREEDY)
        engine.complete(smol, "Rome is a very old city in Italy. " * 3, max_tokens=1)
        engine.complete(smol, "Cats are", max_tokens=1)  # Frees the cells of the first reply.
        first, again = (
            engine.complete(smol, "Rome is a very old city in Italy. " * 2 + "It has", logprobs=1, **long)
            for _ in range(2)
        )
    assert again.choices == first.choices


def test_a_reply_has_the_warning_of_each_of_its_choices(engine, dense):
    prompts = [[5] * 70, [5] * 80, [5] * 80]
    warning = engine.complete(dense, prompts, max_context_length=64, max_tokens=1).warning
    assert (warning.count("from 70"), warning.count("from 80")) == (1, 1)
