"""KoboldCpp's saved settings."""

import json

import pytest

from corral.catalog.modelfiles.kobold import ServerKeys, read_server_keys
from corral.core.errors import ModelError
from tests.catalog.ggufs import write_gguf
from tests.catalog.rendering import prompt
from tests.serving import serving

ALWAYS = {"auto_rope": True, "context_shift": True}


@pytest.fixture
def saved(catalog, models):
    """Saves `story.kcpps` for the weights beside it, and finds it."""
    write_gguf(models / "weights.gguf", **{"tokenizer.chat_template": "own"})

    def save(**keys):
        (models / "story.kcpps").write_text(json.dumps({"model_param": "weights.gguf"} | keys, indent=1))
        return catalog.find("story")

    return save


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({"threads": -1, "gpulayers": -1, "blasthreads": 0, "maingpu": -1, "istemplate": True}, {}),
        ({"lora": None, "loramult": 1.0, "draftamount": 8, "usevulkan": [], "quantkv": 0, "sdmodel": ""}, {}),
        (
            {"contextsize": "8192", "threads": 3, "gpulayers": 0},
            {"context": 8192, "threads": 3, "gpu_layers": 0},
        ),
        ({"blasbatchsize": -1, "debugmode": -1}, {"batch_tokens": 8, "debug": False}),
        ({"noshift": True}, {"context_shift": False}),
        ({"ropeconfig": [0.0, 20000]}, {}),
        ({"ropeconfig": [0.5]}, {"auto_rope": None, "rope_freq_scale": 0.5, "rope_freq_base": 10000}),
        ({"nommap": True}, {"mmap": False}),
        ({"flashattention": False, "noflashattention": False}, {}),
        ({"quantkv": 2}, {"cache_type_k": "q4_0", "cache_type_v": "q4_0"}),
        ({"quantkv": "q8_0", "noflashattention": True}, {"cache_type_k": "q8_0", "flash_attention": False}),
        ({"usecpu": True, "usecuda": None}, {"accelerator": "cpu"}),
        ({"usevulkan": [0, 2]}, {"accelerator": "vulkan,auto", "gpus": (0, 2)}),
        (
            {"usecublas": ["lowvram", "1", "mmq", "rowsplit"], "tensor_split": [3, 1]},
            {
                "accelerator": "cuda,auto",
                "gpus": (1,),
                "low_vram": True,
                "split_mode": "row",
                "tensor_split": (3, 1),
            },
        ),
        (
            {"overridekv": "a.b=int:1,c=str:x", "moeexperts": 2},
            {"overrides": ("a.b=int:1", "c=str:x", "llama.expert_used_count=int:2")},
        ),
        ({"chatcompletionsadapter": "AutoGuess"}, {}),
    ],
)
def test_flags_become_settings(keys, settings, saved):
    model = saved(**keys)
    assert model.settings == {name: value for name, value in (ALWAYS | settings).items() if value is not None}
    assert model.warnings == ()


@pytest.mark.parametrize(
    "written",
    ['"temperature": 0.3', '{"temperature": 0.3}', r"{\"temperature\": 0.3}", {"temperature": 0.3}],
    ids=str,
)
def test_gendefaults_in_each_form_that_koboldcpp_reads(saved, written):
    model = saved(gendefaults=written)
    assert (model.defaults["temperature"], model.warnings) == (0.3, ())


@pytest.mark.parametrize("key", ["gendefaults", "jinja_kwargs"])
def test_an_unreadable_object_is_a_warning(saved, key):
    [warning] = saved(**{key: "temperature=0.3"}).warnings
    assert f"`{key}` left unused: it does not hold a JSON object" in warning


def test_request_defaults_follow_koboldcpps_rules(saved):
    model = saved(
        smartcontext=True, defaultgenamt=99, gendefaults='{"rep_pen": 1.1}', jinja_kwargs='{"a": true}'
    )
    assert model.defaults == {
        "formulas": "koboldcpp",
        "smart_context": True,
        "max_tokens": 99,
        "repeat_penalty": 1.1,
        "chat_template_kwargs": {"a": True},
    }


def test_paths_from_windows_lead_to_the_files_beside_it(catalog, models):
    weights, tune = write_gguf(models / "deep/Weights.GGUF"), write_gguf(models / "deep/tune.gguf")
    keys = {"model": ["D:\\AI\\Weights.GGUF"], "model_param": "", "lora": [".\\tune.gguf", "base.gguf"]}
    (models / "deep/story.kcppt").write_text(json.dumps(keys), encoding="utf-16")
    model = catalog.find("story")
    assert (model.path, model.settings["lora"], model.settings["lora_base"]) == (
        weights,
        (str(tune),),
        "base.gguf",
    )


def test_what_has_no_effect_is_reported_and_no_command_runs(saved, catalog, tmp_path):
    model = saved(
        port=5001, host="0.0.0.0", password="secret", contextsiez=9, onready=f"touch {tmp_path}/ran"
    )
    port, password, host, unknown = model.warnings
    assert "line 3: `port` counts only if" in port
    assert "line 4: `host` left unused" in host
    assert "`password` counts only if" in password
    assert "secret" not in password
    assert "did you mean `contextsize`" in unknown
    assert "onready is obsolete" in catalog.describe("story").warnings[-1]
    assert not (tmp_path / "ran").exists()


def test_a_file_that_is_served_gives_the_port_and_the_password(dense, tmp_path):
    keys = {"model": str(dense), "port": 5001, "port_param": "5002", "password": 1234, "threads": 1}
    (file := tmp_path / "story.kcpps").write_text(json.dumps(keys))
    assert (read_server_keys(str(file)), read_server_keys(str(dense))) == (
        ServerKeys(5002, "1234"),
        ServerKeys(),
    )
    with serving(file) as server:
        assert server.http.base_url.port != 5002  # The flag comes first.
        assert server.http.get("/v1/models").status_code == 401
        assert server.http.get("/v1/models", headers={"Authorization": "Bearer 1234"}).status_code == 200


def test_an_adapter_becomes_the_chat_template(saved, models):
    adapter = {"system_start": "", "user_start": "{{ U }} ", "assistant_end": "</s>", "assistant_gen": "A:"}
    (models / "Mine.json").write_text(json.dumps(adapter))
    for value in ("Mine", "Mine.json", adapter, json.dumps(adapter)):
        model = saved(chatcompletionsadapter=value)
        text = prompt(model, "system: s", "user: a", "assistant: b", "user: c")
        assert text == "s{{ U }} a\n### Response:\nb</s>{{ U }} cA:"
        assert model.defaults["stop"] == ("{{ U }}", "### Response:")
    assert "the GGUF's own template is used" in saved(chatcompletionsadapter="ChatML").warnings[0]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('{\n"model": "C:\\models\\a.gguf"}', r"line 2: this is not JSON.*each \\ twice"),
        ('{"model": "weights.gguf",\n"threads": "many"}', "line 2: `threads` must be a number"),
        ('{"model": "weights.gguf",\n"quantkv": 9}', "line 2: `quantkv` is wrong"),
        ('{"model": "weights.gguf", "ropeconfig": [NaN, 500]}', "`ropeconfig` must be a number"),
        ('{"model": "weights.gguf", "ropeconfig": [null, 500]}', "`ropeconfig` lacks its first number"),
        ('{"model": "gone.gguf"}', "line 1: `model` names 'gone.gguf'"),
        ('{"model": []}', "names no weights"),
        ("[1]", "must hold keys"),
        pytest.param("[" * 100_000, "nested more than 32 deep", id="nesting"),
    ],
)
def test_a_bad_file_is_named_with_line_and_cause(text, fault, catalog, models):
    write_gguf(models / "weights.gguf")
    (models / "bad.kcpps").write_text(text)
    with pytest.raises(ModelError, match=rf"bad\.kcpps.*{fault}"):
        catalog.resolve(str(models / "bad.kcpps"))
    assert [bool(info.problem) for info in catalog.list()] == [True, False]
