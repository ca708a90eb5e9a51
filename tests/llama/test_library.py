"""What libllama has to say reaches the user."""

import subprocess
import sys

import numpy as np

import corral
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
