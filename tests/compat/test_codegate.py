"""CodeGate's engine, compared with llama-cpp-python's `Llama`, which CodeGate's own class wraps."""

import asyncio
import inspect
import json
import threading

import numpy as np
import psutil
import pytest
from llama_cpp import LLAMA_POOLING_TYPE_MEAN, Llama, LlamaGrammar, LogitsProcessorList, StoppingCriteriaList

from corral.compat import LlamaCppInferenceEngine, codegate
from corral.runtime.supervisor import Supervisor
from tests import scripted, tiny
from tests.processes import eventually, has_ended, suspended, workers_of

HELLO = [{"role": "user", "content": "Hi"}]
# Whole characters only, since Llama drops the bytes of broken ones and then counts differently.
WORDS_ONLY = dict.fromkeys(range(tiny.FIRST_WORD), -100.0)
SCHEMA = {
    "type": "object",
    "properties": {"a": {"const": 1}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def ours():
    yield LlamaCppInferenceEngine()
    LlamaCppInferenceEngine()._close_models()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A tiny model whose chat template writes the BOS token, which Llama would not add."""
    file = tmp_path_factory.mktemp("codegate") / "coder.gguf"
    return str(tiny.write(file, template="{{ bos_token }}" + tiny.CHATML))


@pytest.fixture(scope="module")
def theirs(path):
    return Llama(path, n_ctx=512, n_threads=1, n_threads_batch=1, verbose=False)


@pytest.fixture
def both(ours, theirs, path):
    def call(method, **request):
        reference = theirs.create_chat_completion if method == "chat" else theirs.create_completion
        return asyncio.run(getattr(ours, method)(path, **request)), reference(**request)

    return call


def worker_of(ours, path):
    (pid,) = (
        one.pid for one in ours._generation_models._engine.status() if path.endswith(f"{one.name}.gguf")
    )
    return psutil.Process(pid)


def comparable(reply):
    assert (type(reply), type(reply["created"])) == (dict, int)
    return reply | {"id": reply["id"].partition("-")[0], "created": 0}


def merged(chunks):
    """Join consecutive text chunks, since timing decides where a stream is cut."""
    result = []
    for chunk in map(comparable, chunks):
        (choice,) = chunk["choices"]
        holder, key = (choice["delta"], "content") if "delta" in choice else (choice, "text")
        text = holder.pop(key, None)
        if result and result[-1][0] == chunk:
            result[-1][1] += text
        else:
            result.append([chunk, text])
    return result


@pytest.mark.parametrize(
    ("defaults", "method"),
    [
        (codegate._COMPLETION_DEFAULTS, Llama.create_completion),
        (codegate._CHAT_DEFAULTS, Llama.create_chat_completion),
    ],
)
def test_the_keywords_and_their_defaults_are_llamas(defaults, method):
    _, *parameters = inspect.signature(method).parameters.values()
    unset = (inspect.Parameter.empty, [], False)
    assert {one.name: None if one.default in unset else one.default for one in parameters} == {
        name: default or None for name, default in defaults.items()
    }


def test_the_typed_keywords_are_the_accepted_ones():
    assert codegate.LlamaCompletionKeywords.__optional_keys__ == codegate._COMPLETION_DEFAULTS.keys()
    assert codegate.LlamaChatKeywords.__optional_keys__ == codegate._CHAT_DEFAULTS.keys()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("method", "asked"),
    [
        ("complete", {"prompt": "red"}),
        ("complete", {"prompt": [1, tiny.FIRST_WORD], "max_tokens": 3, "model": "named"}),
        ("complete", {"prompt": "x" * 500, "max_tokens": None}),
        ("complete", {"prompt": "x" * 500, "max_tokens": 0}),
        ("complete", {"prompt": "red", "suffix": None, "stop": None, "seed": None, "logprobs": None}),
        ("chat", {"messages": HELLO, "max_tokens": 5}),
        (
            "chat",
            {"messages": HELLO, "max_tokens": 5, "tools": None, "tool_choice": None, "top_logprobs": None},
        ),
    ],
)
def test_results_equal_llamas(both, method, asked, stream):
    ours, theirs = both(method, **asked, temperature=0, logit_bias=WORDS_ONLY, stream=stream)
    view = merged if stream else comparable
    assert view(ours) == view(theirs)


def test_stop_and_echo_give_llamas_choice(both):
    asked = {"prompt": "red", "temperature": 0, "logit_bias": WORDS_ONLY}
    stop = both("complete", **asked)[1]["choices"][0]["text"][4:6]
    ours, theirs = both("complete", **asked, stop=stop, echo=True)
    assert ours["choices"] == theirs["choices"]
    assert ours["choices"][0]["finish_reason"] == "stop"


def test_grammar_objects_and_schemas_are_obeyed(both):
    ours, theirs = both("complete", prompt="a", grammar=LlamaGrammar.from_string('root ::= "yes"'))
    assert ours["choices"] == theirs["choices"]
    for constraint in (
        {"grammar": LlamaGrammar.from_json_schema(json.dumps(SCHEMA))},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
    ):
        for reply in both("chat", messages=HELLO, temperature=0, **constraint):
            assert json.loads(reply["choices"][0]["message"]["content"]) == {"a": 1}


def test_none_is_the_default_for_every_keyword(ours, path):
    for method, known, asked in (
        (ours.complete, codegate._COMPLETION_DEFAULTS, {"prompt": "red"}),
        (ours.chat, codegate._CHAT_DEFAULTS, {"messages": HELLO}),
    ):
        asked |= {"seed": 7, "max_tokens": 12}
        left_out = asyncio.run(method(path, **asked))
        assert asyncio.run(method(path, **dict.fromkeys(known) | asked))["choices"] == left_out["choices"]


@pytest.mark.parametrize(
    ("method", "asked", "error", "words"),
    [
        ("complete", {"prompt": "a", "n": 2}, TypeError, "unexpected keyword argument 'n'"),
        ("chat", {"messages": HELLO, "echo": True}, TypeError, "unexpected keyword argument 'echo'"),
        ("complete", {}, TypeError, "'prompt'"),
        ("complete", {"prompt": "x" * 511}, ValueError, "512"),
        ("chat", {"messages": [{"role": "user", "content": "x" * 600}]}, ValueError, "512"),
    ],
)
def test_exceptions_are_llamas(ours, theirs, path, method, asked, error, words):
    with pytest.raises(error, match=words):
        (theirs.create_chat_completion if method == "chat" else theirs.create_completion)(**asked)
    with pytest.raises(error, match=words):
        asyncio.run(getattr(ours, method)(path, **asked))


def test_a_file_that_is_absent_or_damaged_is_a_value_error(ours, tmp_path):
    (damaged := tmp_path / "damaged.gguf").write_text("no model")
    for file, words in (
        ("owner/absent", "Model path does not exist"),
        (str(damaged), "Failed to load model"),
    ):
        with pytest.raises(ValueError, match=words):
            Llama(file, verbose=False)
        with pytest.raises(ValueError, match=words):
            asyncio.run(ours.complete(file, prompt="a"))


@pytest.mark.parametrize(
    ("name", "value"),
    [("logits_processor", LogitsProcessorList([max])), ("stopping_criteria", StoppingCriteriaList([max]))],
)
def test_callbacks_are_refused_by_name(ours, path, name, value):
    with pytest.raises(ValueError, match=name):
        asyncio.run(ours.complete(path, prompt="a", **{name: value}))


@pytest.mark.parametrize("n_ctx", [None, -1, 8])
def test_an_n_ctx_that_is_no_context_length_is_refused_by_name(ours, path, n_ctx):
    with pytest.raises(ValueError, match="n_ctx"):
        asyncio.run(ours.complete(path, n_ctx, prompt="a"))


def test_each_call_gets_its_own_n_ctx_even_side_by_side(ours, path):
    async def totals(*context_lengths):
        asked = {"prompt": "x" * 60, "max_tokens": None, "logit_bias": WORDS_ONLY}
        replies = await asyncio.gather(*(ours.complete(path, n_ctx, 0, **asked) for n_ctx in context_lengths))
        return tuple(reply["usage"]["total_tokens"] for reply in replies)

    assert asyncio.run(totals(64, 600, 100)) == (64, 600, 100)
    workers = workers_of()
    assert asyncio.run(totals(80)) == (80,)
    assert set(workers_of()) <= set(workers)  # The one with the shorter context may have been leaving.


def test_a_file_that_has_chatted_embeds_as_llama_does(ours, path):
    asyncio.run(ours.chat(path, messages=HELLO, max_tokens=1))
    reference, texts = (
        Llama(path, embedding=True, pooling_type=LLAMA_POOLING_TYPE_MEAN, n_threads=1, verbose=False),
        ["red", "blue " * 9, "x" * 900],
    )
    vectors = asyncio.run(ours.embed(path, texts))
    np.testing.assert_allclose(vectors, reference.embed(texts), atol=0.02)
    assert asyncio.run(ours.embed(path, "red")) == pytest.approx(vectors[0], abs=0.02)
    assert asyncio.run(ours.embed(path, [])) == []


def test_codegates_own_embedder_gives_llamas_raw_vectors(ours, embedder):
    texts = ["import invokehttp", "Is this package safe?"]
    expected = Llama(str(embedder), embedding=True, n_threads=1, verbose=False).embed(texts)
    np.testing.assert_allclose(asyncio.run(ours.embed(str(embedder), texts, -1)), expected, atol=0.02)


def test_tools_are_called_with_codegates_own_arguments(ours, tmp_path):
    model = str(scripted.write(tmp_path / "caller.gguf"))
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    reply = asyncio.run(ours.chat(model, 32768, -1, messages=HELLO, tools=tools, tool_choice=tools[0]))
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("weather", {"a": 1})


def test_the_loop_runs_while_a_model_loads_and_replies(ours, path, monkeypatch):
    asyncio.run(ours.chat(path, messages=HELLO, max_tokens=1))
    worker, submit, threads = worker_of(ours, path), Supervisor.submit, set()

    def noting_the_thread(supervisor, handle):
        """The thread that submits a load or a request also waits for it."""
        threads.add(threading.current_thread())
        submit(supervisor, handle)

    async def main():
        await ours.embed(path, "red")
        with suspended(worker.pid):
            whole = asyncio.create_task(ours.chat(path, messages=HELLO, max_tokens=3))
            stream = asyncio.create_task(ours.chat(path, messages=HELLO, max_tokens=3, stream=True))
            finished, _ = await asyncio.wait([whole, stream], timeout=0.2)
        assert not finished
        assert (await whole)["object"] == "chat.completion"
        assert [chunk async for chunk in await stream][-1]["choices"][0]["finish_reason"]

    monkeypatch.setattr(Supervisor, "submit", noting_the_thread)
    asyncio.run(main())
    assert threads and threading.current_thread() not in threads


def test_dropping_a_stream_or_cancelling_a_task_ends_the_request(ours, path, monkeypatch):
    endless = {"prompt": "a", "max_tokens": None, "logit_bias": WORDS_ONLY}
    cut_short, cancel = set(), Supervisor.cancel

    def noting_the_unfinished(supervisor, handle):
        if not handle.over:
            cut_short.add(handle.id)
        cancel(supervisor, handle)

    async def main():
        next(await ours.complete(path, 32768, stream=True, **endless))
        assert await asyncio.to_thread(eventually, lambda: len(cut_short) == 1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ours.complete(path, 32768, **endless), 0.2)
        assert eventually(lambda: len(cut_short) == 2)

    monkeypatch.setattr(Supervisor, "cancel", noting_the_unfinished)
    asyncio.run(main())


def test_a_new_construction_keeps_the_models_and_closing_frees_them(ours, path):
    asyncio.run(ours.complete(path, prompt="a"))
    worker = worker_of(ours, path)
    assert LlamaCppInferenceEngine() is ours
    assert worker_of(ours, path) == worker
    ours._close_models()
    assert has_ended(worker)
    assert asyncio.run(ours.complete(path, prompt="a"))["object"] == "text_completion"
