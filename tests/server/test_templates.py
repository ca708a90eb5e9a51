"""Each API's default for reasoning, and llama.cpp's names of templates, over HTTP."""

import pytest

from tests import scripted, tiny
from tests.server.entrypoints import ROUTES
from tests.serving import serving

HI = [{"role": "user", "content": "Hi"}]
OFF_UNLESS_TOLD = (
    "{% for m in messages %}{{ m.content }}{% endfor %}{{ '<think>' if enable_thinking else '<answer>' }}"
)
SCRIPTS = {"on": ["<think>", "Let me see.", "</think>", "Hello."], "off": ["<answer>", "Hello."]}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    for name in ("chatml", "mistral-v7"):
        tiny.write(folder / f"holds-{name}.gguf", template=name)
        (folder / f"sets-{name}.yaml").write_text(f"version: 1\nmodel: thinker.gguf\nchat_template: {name}")
    thinker = scripted.write(folder / "thinker.gguf", SCRIPTS, template=OFF_UNLESS_TOLD)
    with serving(thinker, "--context", 256, "--threads", 1, "--models-dir", folder) as server:
        yield server.http


@pytest.mark.parametrize(
    ("entrypoint", "reasons"),
    [("openai chat", True), ("responses", True), ("ollama chat", True), ("anthropic", False)],
)
def test_reasoning_is_on_by_default_except_in_anthropics_api(http, entrypoint, reasons):
    reply = ROUTES[entrypoint].post(http, "Hi", model="thinker").text
    assert ("Let me see." in reply, "Hello." in reply) == (reasons, True)


@pytest.mark.parametrize("model", ["holds-chatml", "sets-chatml"])
def test_chatml_works_by_name(http, model):
    reply = http.post("/apply-template", json={"model": model, "messages": HI})
    assert reply.json() == {"prompt": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"}


@pytest.mark.parametrize("model", ["holds-mistral-v7", "sets-mistral-v7"])
def test_another_built_in_template_is_refused_by_name(http, model):
    reply = http.post("/v1/chat/completions", json={"model": model, "messages": HI})
    assert reply.status_code == 400
    assert "'mistral-v7' is no file, and of llama.cpp's built-in" in reply.json()["error"]["message"]


def test_a_prompt_without_the_generation_prompt(http):
    reply = http.post(
        "/apply-template", json={"model": "sets-chatml", "messages": HI, "add_generation_prompt": False}
    )
    assert reply.json() == {"prompt": "<|im_start|>user\nHi<|im_end|>\n"}
