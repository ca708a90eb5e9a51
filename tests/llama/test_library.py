"""What libllama has to say reaches the user."""

import subprocess
import sys

import numpy as np
import pytest

import corral
from corral.core.errors import ModelError
from corral.llama import library, thread_pool
from corral.llama.context import Context
from corral.llama.model import Model
from corral.llama.params import ContextSize
from corral.runtime.worker_handle import _cause_of_exit

PARTIAL_COPY = """
import sys, pathlib
from corral.llama.context import Context, ContextSize, Model
Context(Model(pathlib.Path(sys.argv[1])), ContextSize(256, 2, 8, 8, 1)).copy_kv(0, 1, 0, 5)
"""


def test_the_text_of_a_failed_assertion_is_the_cause_of_a_workers_end(architecture):
    ended = subprocess.run(
        [sys.executable, "-c", PARTIAL_COPY, architecture("qwen4exp")], capture_output=True, text=True
    )
    cause = _cause_of_exit(ended.stderr, ended.returncode)
    assert cause.startswith(": llama-memory-hybrid-idx.cpp:")
    assert "partial seq_cp is not supported" in cause


def test_a_warning_of_degraded_output_is_logged_once_and_only_where_it_holds(architecture, caplog):
    with corral.Engine(threads=1, context=256) as engine:
        assert engine.load(architecture("minimax-m3")).parallel == 1
        replies = engine.complete(architecture("minimax-m3"), "abc", n=2, max_tokens=3, ignore_eos=True)
        assert replies.usage.completion_tokens == 6
        assert "runs one request at a time" in caplog.text
        assert "llama.cpp warns" not in caplog.text
        engine.load(architecture("minimax-m3"), flash_attention=False)
    assert caplog.text.count("llama.cpp warns: flash attention disabled; MSA requires it") == 1


@pytest.mark.parametrize("name", ["plamo2", "arwkv7"])
def test_a_model_that_is_wrong_in_a_batch_answers_several_prompts_as_it_does_each(architecture, caplog, name):
    path, prompts = architecture(name), ["a first prompt", "and a second one", "then the third"]
    options = {"max_tokens": 3, "temperature": 0, "ignore_eos": True, "logprobs": 0}

    def logprobs(*replies):
        return [entry.logprob for reply in replies for choice in reply.choices for entry in choice.logprobs]

    with corral.Engine(threads=1, context=256, cache_disk=0) as engine:
        together = logprobs(engine.complete(path, prompts, **options))
        alone = logprobs(*(engine.complete(path, one, deterministic=True, **options) for one in prompts))
    assert together == pytest.approx(alone, abs=0.01)
    assert "runs one request at a time" in caplog.text


def test_a_speech_model_is_refused(architecture):
    with pytest.raises(ModelError, match=r"is a speech model \(moshi\)"):
        Model(architecture("moshi"))


def test_a_build_without_openmp_shares_one_thread_pool(dense, monkeypatch):
    def logits(model):
        context = Context(model, ContextSize(256, 1, 8, 1, threads=2))
        context.add(0, 0, [1, 2, 3], outputs=1)
        return context.decode().copy()

    model = Model(dense)
    without_pool = logits(model)
    monkeypatch.setattr(library, "features", lambda: "CPU : NEON = 1 | ")
    thread_pool._pool.cache_clear()
    assert all(np.array_equal(logits(model), without_pool) for _ in range(2))
    assert (thread_pool._pool.cache_info().misses, thread_pool._pool.cache_info().hits) == (1, 1)
    model.close()
