"""Tests that hold on every backend. All run the same weights, so transformers' own output is the reference."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import transformers

import corral
from tests.extras.model_files import PEER, write_model_file
from tests.processes import eventually, falls_idle, has_ended, is_working

REPOSITORIES = {
    "writer": "distilbert/distilgpt2",
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
USES = {"writer": [], "embedder": ["embeddings"], "reranker": ["rerank"]}
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
PROMPT, GREEDY = "The quick brown fox", {"temperature": 0, "max_tokens": 12}
TEXTS = ["Berlin has 3.5 million people.", "A naïve cat sat on the mat."]


@pytest.fixture(scope="module")
def own_folders(real_catalog):
    return {
        role: real_catalog.resolve(f"{name}:safetensors").path.parent for role, name in REPOSITORIES.items()
    }


@pytest.fixture(scope="module")
def expected(own_folders):
    tokenizer = transformers.AutoTokenizer.from_pretrained(own_folders["writer"])
    model = transformers.AutoModelForCausalLM.from_pretrained(own_folders["writer"])
    inputs = tokenizer(PROMPT, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0]
    return tokenizer.decode(tokens[inputs.input_ids.shape[1] :])


@pytest.fixture(scope="module", params=["llama-cpp", "transformers", "external"])
def engine(request, tmp_path_factory, real_model, own_folders):
    folder, backend = tmp_path_factory.mktemp("models"), request.param
    for role, repository in REPOSITORIES.items():
        weights = own_folders[role] if backend == "transformers" else real_model(f"{repository}:F16")
        keys = {"options": ["real"], "known_usecases": USES[role]} if backend == "external" else {}
        write_model_file(folder, role, weights, backend=backend, chat_template=TEMPLATE, **keys)
    with corral.Engine(models_dir=folder, threads=1, external_grpc_backends=f"external:{PEER}") as engine:
        assert engine.catalog.describe("writer").backend == backend
        yield engine


def processes_of(engine, name):
    worker = psutil.Process(next(status.pid for status in engine.status() if status.name == name))
    return [worker, *worker.children(recursive=True)]


def test_a_greedy_reply_is_the_models_own(engine, expected):
    reply = engine.complete("writer", PROMPT, **GREEDY)
    assert (reply.text, reply.finish_reason, reply.warning) == (expected, "length", None)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 12)


def test_a_stream_comes_in_pieces_and_equals_the_whole(engine, expected):
    def pieces(prompt):
        return [delta.text for delta in engine.stream_complete("writer", prompt, **GREEDY)]

    assert "".join(pieces(PROMPT)) == expected
    # A reply that has been given before may be drafted whole, and then comes in one step.
    assert len(pieces("In the year 1850, the")) > 2


def test_a_stop_string_across_pieces_is_left_out(engine, expected):
    stop = expected[9:17]
    choice = engine.complete("writer", PROMPT, stop=stop, **GREEDY).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop) == (expected[:9], "stop", stop)


def test_post_processing_and_echo_apply(engine, expected):
    reply = engine.complete("writer", PROMPT, echo=True, cutstrings="[aeiou]", trimspace="Th", **GREEDY)
    assert reply.text == (PROMPT + expected).translate(dict.fromkeys(b"aeiou"))[2:].strip()


def test_a_chat_is_its_template_rendered(engine):
    raw = engine.complete("writer", "user: Hello\nassistant:", **GREEDY)
    assert engine.chat("writer", "Hello", **GREEDY).text == raw.text


def test_a_seed_repeats_and_choices_differ(engine):
    first, again = (engine.complete("writer", PROMPT, n=2, seed=5, max_tokens=8) for _ in range(2))
    texts = [choice.text for choice in first.choices]
    assert texts == [choice.text for choice in again.choices]
    assert texts[0] != texts[1]
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (4, 16)


def test_a_grammar_holds(engine):
    reply = engine.complete("writer", PROMPT, grammar='root ::= " yés" | " 狐"', **GREEDY)
    assert (reply.text in (" yés", " 狐"), reply.finish_reason) == (True, "stop")


def test_requests_at_once_get_their_own_replies(engine, expected):
    with ThreadPoolExecutor(6) as threads:
        replies = threads.map(
            lambda prompt: engine.complete("writer", prompt, **GREEDY), [PROMPT, "Rain"] * 3
        )
    assert [reply.text == expected for reply in replies] == [True, False] * 3


def test_leaving_a_stream_stops_the_work(engine, expected):
    with engine.stream_complete("writer", PROMPT, max_tokens=500, ignore_eos=True, n=64) as stream:
        deltas = iter(stream)  # Dropping it would cancel.
        next(deltas)
        processes = processes_of(engine, "writer")
        assert eventually(lambda: is_working(processes))
    assert falls_idle(processes)
    assert engine.complete("writer", PROMPT, **GREEDY).text == expected


def test_tokens_are_the_models_own(engine):
    assert engine.tokenize("writer", PROMPT) == [464, 2068, 7586, 21831]


def test_what_a_model_cannot_do_is_refused(engine):
    for ask in (lambda: engine.rerank("writer", "a", ["b"]), lambda: engine.speak("writer", "Hello")):
        with pytest.raises(corral.InvalidRequestError, match=r"only generates text|has no \w+ call"):
            ask()


def own_outputs(folder, kind, *texts):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    with torch.no_grad():
        return kind.from_pretrained(folder)(**inputs)[0][0], inputs.input_ids.shape[1]


def test_embeddings_are_the_models_own(engine, own_folders):
    own = [own_outputs(own_folders["embedder"], transformers.AutoModel, text) for text in TEXTS]
    result = engine.embed("embedder", TEXTS, dimensions=64)
    means = torch.stack([states.mean(0)[:64] for states, _ in own])
    np.testing.assert_allclose(result.vectors, torch.nn.functional.normalize(means), atol=3e-3)
    assert result.usage.prompt_tokens == sum(count for _, count in own)
    with pytest.raises(corral.InvalidRequestError, match="from 1 to 384"):
        engine.embed("embedder", TEXTS, dimensions=385)


def test_rerank_scores_are_the_models_own(engine, own_folders):
    query, kind = "How many people live in Berlin?", transformers.AutoModelForSequenceClassification
    own = [own_outputs(own_folders["reranker"], kind, query, text)[0].item() for text in TEXTS]
    results = engine.rerank("reranker", query, TEXTS[::-1]).results
    assert [result.index for result in results] == [1, 0]
    assert [result.score for result in results] == pytest.approx(own, abs=0.05)


def test_unloading_leaves_no_process(engine):
    engine.load("writer")
    processes = processes_of(engine, "writer")
    assert engine.unload("writer")
    assert eventually(lambda: all(map(has_ended, processes)))
