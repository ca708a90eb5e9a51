"""LocalAI's, KoboldCpp's and Ollama's model files take effect in a real engine."""

import json

import pytest

import corral
from tests import tiny
from tests.catalog import ollama_store

REPLY = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}


@pytest.fixture
def running(home, models):
    tiny.write(models / "weights.gguf", template=None)
    with corral.Engine(home=home, models_dir=models, threads=1, cache_disk=0) as engine:
        yield engine


def test_a_yaml_shapes_the_prompt_and_is_followed_when_it_changes(running, models, monkeypatch):
    monkeypatch.setattr("corral.runtime.resolver._UNCHECKED_SECONDS", 0)
    text = "model: weights.gguf\ncontext_size: 128\nroles: {user: 'U: '}\ntemplate: {chat: '{{.Input}} A:'}\n"
    (models / "story.yaml").write_text(text + f"echo: true\nparameters: {json.dumps(REPLY)}")
    reply = running.chat("story", "Hi")
    assert (reply.text[:8], reply.usage.completion_tokens, running.load("story").context) == (
        "U: Hi A:",
        3,
        128,
    )

    (models / "story.yaml").write_text(text + f"reply_prefix: '> '\nparameters: {json.dumps(REPLY)}")
    assert running.chat("story", "Hi").text == "> " + reply.text[8:]


def test_a_kcpps_loads_and_runs_no_command(running, models):
    keys = {"model": "weights.gguf", "contextsize": 256, "usecpu": True, "onready": f"touch {models}/ran"}
    (models / "story.kcpps").write_text(json.dumps(keys | {"chatcompletionsadapter": "AutoGuess"}))
    assert "### Instruction:\nHi\n### Response:\n" in running.chat("story", "Hi", echo=True, **REPLY).text
    assert (running.load("story").context, (models / "ran").exists()) == (256, False)


def test_an_ollama_model_chats_with_its_template_and_system_prompt(running, models):
    layers = {
        "template": "[{{ .System }}]{{ .Prompt }}=",
        "system": "Be brief.",
        "params": {"num_predict": 2},
    }
    ollama_store.add(
        models, "registry.ollama.ai/library/tiny/latest", model=models / "weights.gguf", **layers
    )
    reply = running.chat("Tiny", "Hi", echo=True, ignore_eos=True)
    assert (reply.text[:14], reply.usage.completion_tokens) == ("[Be brief.]Hi=", 2)
