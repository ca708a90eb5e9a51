"""Listing, loading, pulling and changing models, through Ollama's own client."""

import os
import shutil
import threading
import time

import ollama
import pytest

from corral.core.keys import KeyFile
from tests.catalog import ollama_store
from tests.catalog.hub_server import Hub
from tests.serving import serving

ECHO = {"echo": True, "num_predict": 0}


@pytest.fixture(scope="module")
def hub(tmp_path_factory, dense):
    with Hub(tmp_path_factory.mktemp("hub")) as hub:
        for repository in ("acme/tiny", "acme/slow", "acme/later"):
            (hub.root / repository).mkdir(parents=True)
            for quant in ("Q4_K_M", "Q8_0"):
                shutil.copy(dense, hub.root / repository / f"tiny-{quant}.gguf")
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.go_on.set()
        hub.shutdown()


@pytest.fixture(scope="module")
def own(tmp_path_factory, dense, hub):
    """A server whose models the tests may change."""
    folder = tmp_path_factory.mktemp("own")
    shutil.copy(dense, folder / "mine.gguf")
    (folder / "empty.gguf").touch()
    (folder / "later.yaml").write_text("{name: later, parameters: {model: 'acme/later:Q8_0'}}")
    layers = {"model": dense, "template": "Q: {{ .Prompt }} A:", "params": {"num_predict": 2, "num_ctx": 64}}
    ollama_store.add(folder / "ollama", "registry.ollama.ai/library/old/3b", **layers)
    env = os.environ | {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": "none",
        "CORRAL_HOME": str(tmp_path_factory.mktemp("home")),
    }
    flags = ["--models-dir", folder, "--threads", 1, "--context", 512]
    with serving(dense, *flags, env=env) as server:
        yield server


@pytest.fixture(scope="module")
def client(own):
    with ollama.Client(own.url, trust_env=False) as client:
        yield client


def listed(client):
    return {model.model: model for model in client.list().models}


def refusal(call, *arguments, **keywords):
    with pytest.raises(ollama.ResponseError) as caught:
        call(*arguments, **keywords)
    return f"{caught.value.status_code} {caught.value.error}"


def test_tags_and_show_describe_served_and_listed_models(own, client, dense):
    models = listed(client)
    assert {"dense:latest", "mine:latest"} <= models.keys()
    assert "empty:latest" not in models
    assert (models["mine:latest"].size, models["mine:latest"].details.family) == (
        dense.stat().st_size,
        "llama",
    )
    shown = client.show("dense:latest")
    assert shown.modelinfo["llama.context_length"] == 4096
    assert shown.capabilities == ["completion", "tools"]
    assert "<|im_start|>" in shown.template
    assert refusal(client.show, str(dense)).startswith("404")
    assert all(part.isdigit() for part in own.http.get("/api/version").json()["version"].split("."))


def test_what_ollama_stored_is_served_under_its_name_and_left_alone(client):
    assert "old:3b" in listed(client)
    assert client.pull("old:3b").status == "success"
    assert client.generate("OLD:3b", "abc", options=ECHO).response == "Q: abc A:"
    assert client.show("library/old:3b").parameters.split() == ["num_ctx", "64", "num_predict", "2"]
    assert refusal(client.delete, "old:3b").startswith("403")


def test_an_empty_request_loads_and_unloads(client):
    def minutes_left():
        (model,) = [model for model in client.ps().models if model.name == "mine:latest"]
        assert (model.context_length, 0 < model.size < 100e6, model.size_vram) == (512, True, 0)
        return round((model.expires_at.timestamp() - time.time()) / 60)

    assert client.generate("mine", keep_alive="1h30m").done_reason == "load"
    assert minutes_left() == 90
    for for_ever in (-1, "-1"):
        assert client.chat("mine", keep_alive=for_ever).done_reason == "load"
        assert minutes_left() > 10**8
    assert client.generate("mine:latest", keep_alive=0).done_reason == "unload"
    assert "mine:latest" not in [model.name for model in client.ps().models]


def test_a_created_model_has_its_own_prompt_and_parameters(client):
    parameters = {"num_predict": 3, "stop": ["\n\n", "é"], "num_ctx": 256, "ignore_eos": True, "f16_kv": True}
    opening = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    template = "{{ range .Messages }}{{ .Role }}: {{ .Content }}|{{ end }}"
    made = client.create(
        "me/mario", from_="dense", system="Be", template=template, parameters=parameters, messages=opening
    )
    assert made.status == "success"
    assert (
        client.generate("me/mario", "abc", options=ECHO).response
        == "system: Be|user: Hi|assistant: Ho|user: abc|"
    )
    assert client.generate("me/mario:latest", "abc").eval_count == 3
    assert client.generate("me/mario", "abc", options={"num_predict": 5}).eval_count == 5
    shown = client.show("me/mario")
    assert shown.parameters.split() == [
        "num_ctx",
        "256",
        "ignore_eos",
        "true",
        "num_predict",
        "3",
        "stop",
        '"\\n\\n"',
        "stop",
        '"é"',
    ]

    assert client.copy("me/mario", "luigi").status == "success"
    assert client.generate("luigi", "abc").eval_count == 3
    steps = client.create("luigi", from_="luigi", parameters={"num_predict": 2}, stream=True)
    assert [step.status for step in steps] == ["success"]
    assert client.generate("luigi", "abc").eval_count == 2
    for name in ("luigi", "me/mario:latest"):
        assert client.delete(name).status == "success"
        assert refusal(client.generate, name, "abc").startswith("404")
    assert not {"luigi:latest", "me/mario:latest"} & listed(client).keys()


def test_the_users_own_files_are_neither_changed_nor_named(client, dense):
    for name in ("mine", "dense"):
        assert refusal(client.delete, name).startswith(f"403 {name} is a file of your own")
        assert "choose another name" in refusal(client.copy, "mine", name)
    assert refusal(client.delete, str(dense)).startswith("404")
    assert refusal(client.create, "new", from_=str(dense)).startswith("404")
    for setting in ("lora", "mmproj", "chat_template", "prompt_cache_path"):
        assert setting in refusal(client.create, "new", from_="mine", parameters={setting: str(dense)})
    assert "quantize is not supported" in refusal(client.create, "new", from_="mine", quantize="q4_0")
    assert "cannot be a model's name" in refusal(client.copy, "mine", "../new")
    assert {"dense:latest", "mine:latest"} <= listed(client).keys()


def test_a_pulled_model_answers_to_the_name_that_it_was_pulled_by(client, hub, dense):
    name = "hf.co/acme/tiny:Q8_0"
    first, *steps, last = client.pull(name, stream=True)
    assert (first.status, last.status) == ("pulling manifest", "success")
    assert steps[-1].completed == steps[-1].total == dense.stat().st_size
    assert client.generate(name, "abc", options={"num_predict": 1}).eval_count == 1
    asked = hub.requests
    assert (client.pull(name).status, client.pull("mine").status, hub.requests) == (
        "success",
        "success",
        asked,
    )
    assert client.pull("acme/tiny").status == "success"
    assert {"acme/tiny:Q8_0", "acme/tiny:latest"} <= listed(client).keys()

    client.copy(name, "short")
    assert refusal(client.delete, name).startswith("409 short would lose")
    client.delete("short")
    client.delete(name)
    assert "acme/tiny:Q8_0" not in listed(client)


def test_a_pull_shows_progress_on_the_way_and_can_be_resumed(client, hub, dense):
    hub.cut_at, hub.cut_once = dense.stat().st_size // 2, True
    hub.go_on.clear()
    steps = client.pull("acme/slow", stream=True)
    halfway = next(step for step in steps if step.total)
    assert (halfway.completed or 0) < halfway.total
    steps.close()
    hub.go_on.set()
    assert client.pull("acme/slow").status == "success"
    assert hub.downloads[-1][1] > 0


def test_a_pull_that_cannot_work_names_the_remedy(client):
    assert "hf.co/owner/repo:quant" in refusal(client.pull, "llama3.2:3b")
    assert "acme/none" in refusal(list, client.pull("acme/none", stream=True))
    assert "acme/none" in refusal(client.pull, "acme/none")
    assert "empty.gguf is empty" in refusal(client.pull, "empty")


def test_only_a_pull_starts_a_download(client, hub):
    asked = hub.requests
    assert refusal(client.generate, "acme/later", "abc").startswith("404")
    assert "is not stored here" in refusal(client.generate, "later", "abc")
    assert hub.requests == asked
    assert client.pull("later").status == "success"
    assert client.generate("later", "abc", options={"num_predict": 1}).eval_count == 1


def test_changing_models_and_running_a_template_need_an_admin_key(tmp_path, dense):
    key = KeyFile(tmp_path / "keys.json").add("ann")
    with (
        serving(dense, "--keys-file", tmp_path / "keys.json", "--threads", 1) as server,
        ollama.Client(server.url, trust_env=False, headers={"Authorization": f"Bearer {key}"}) as ann,
    ):
        refusals = [
            refusal(ann.pull, "dense"),
            refusal(ann.create, "new", from_="dense"),
            refusal(ann.copy, "dense", "new"),
            refusal(ann.delete, "dense"),
            refusal(ann.generate, "dense", keep_alive=0),
            refusal(ann.generate, "dense", "a", template="[{{ .Prompt }}]"),
        ]
        assert [(text[:3], "--admin" in text) for text in refusals] == [("403", True)] * 6
        assert ann.generate("dense", "a", template="{{ .Prompt }}", options=ECHO).response == "a"


def test_weights_that_a_model_file_uses_are_not_deleted(client):
    client.pull("later")
    assert refusal(client.delete, "acme/later:Q8_0").startswith("409 later would lose")
