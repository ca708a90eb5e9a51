"""A reply comes from the files that are there when it is asked for."""

import shutil
from functools import partial

import pytest

import corral
from tests import tiny

PROMPT = "red green blue " * 20
# Run by the worker as it starts. Adapters are loaded just after the weights have been read.
REPLACE_DURING_LOAD = """
import os
from corral.llama import lora

def load(*given, load=lora.load):
    if os.path.exists({new!r}):
        os.replace({new!r}, {model!r})
    return load(*given)

lora.load = load
"""
close_to = partial(pytest.approx, abs=0.01)


def score(engine, model):
    reply = engine.complete(model, PROMPT, max_tokens=1, temperature=0, ignore_eos=True, logprobs=0)
    return reply.choices[0].logprobs[0].logprob


def test_weights_that_are_replaced_during_their_load_are_never_taken_for_the_new_ones(engine, tmp_path):
    model, new = tiny.write(tmp_path / "m.gguf"), tiny.write(tmp_path / "new.gguf", seed=1)
    expected = close_to(score(engine, shutil.copy(new, tmp_path / "copy.gguf")))
    assert score(engine, model) != expected
    start = partial(corral.Engine, home=tmp_path, threads=1, context=512, cache_disk="50MB")
    (tmp_path / "sitecustomize.py").write_text(REPLACE_DURING_LOAD.format(new=str(new), model=str(model)))
    with pytest.MonkeyPatch.context() as patch, start() as first:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
        assert score(first, model) == expected
        assert not new.exists()
    with start() as second:
        assert score(second, model) == expected


@pytest.mark.parametrize("given_to", ["Engine", "load"])
def test_a_replaced_adapter_is_read_again_and_a_deleted_one_stays(dense, tmp_path, given_to):
    adapter = tiny.write_lora(tmp_path / "adapter.gguf")
    given = {given_to: {"lora": adapter}}
    with corral.Engine(threads=1, context=512, **given.get("Engine", {})) as engine:
        engine.load(dense, **given.get("load", {}))
        before = score(engine, dense)
        tiny.write_lora(tmp_path / "next.gguf", seed=2).replace(adapter)
        engine.refresh()
        after = score(engine, dense)
        assert after != close_to(before)
        adapter.unlink()
        engine.refresh()
        assert score(engine, dense) == close_to(after)


def test_replaced_templates_are_read_again(dense, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat, completion = tmp_path / "chat.jinja", tmp_path / "completion.jinja"
    chat.write_text("a{{ messages[0].content }}")
    completion.write_text("a{{ input }}")
    with corral.Engine(
        threads=1, context=512, chat_template=chat, completion_template=completion.name
    ) as engine:

        def prompt_tokens():
            engine.refresh()
            return [
                ask(dense, "x", max_tokens=1).usage.prompt_tokens for ask in (engine.chat, engine.complete)
            ]

        in_chat, in_completion = prompt_tokens()
        chat.write_text("aqq{{ messages[0].content }}")
        assert prompt_tokens() == [in_chat + 2, in_completion]
        completion.write_text("aq{{ input }}")
        assert prompt_tokens() == [in_chat + 2, in_completion + 1]
