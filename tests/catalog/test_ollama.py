"""Reading models from Ollama's store."""

import pytest

from corral.core.errors import InvalidRequestError, ModelError, ModelNotFoundError
from tests.catalog import ollama_store
from tests.catalog.ggufs import contents, write_gguf
from tests.catalog.rendering import CALL, TOOL, prompt

BY_TURN = "{{ if .System }}[{{ .System }}]{{ end }}U:{{ .Prompt }} A:{{ .Response }}</s>"
WHOLE = """\
{{- if .System }}[{{ .System }}]{{ end }}
{{- range .Tools }}{{ .Function }}
{{- range $name, $p := .Function.Parameters.Properties }} {{ $name }}={{ index $p.Type 0 }}{{ end }}
{{- end }}
{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if ne .Role "system" }}<{{ .Role }}>{{ .Content }}{{ end }}
{{- range .ToolCalls }}{{ .Function.Name }}({{ .Function.Arguments }}){{ end }}
{{- if $last }}<assistant>{{ if and $.IsThinkSet (not $.Think) }}<think></think>{{ end }}{{ end }}
{{- end }}"""


@pytest.fixture
def stored(catalog, models, tmp_path):
    """Stores `tiny:latest` with these layers, and finds it."""

    def store(own=None, **layers):
        weights = write_gguf(tmp_path / "weights.gguf", **({"tokenizer.chat_template": own} if own else {}))
        ollama_store.add(models, "registry.ollama.ai/library/tiny/latest", **{"model": weights} | layers)
        return catalog.find("tiny")

    return store


def test_names_are_ollamas(catalog, models, tmp_path):
    weights = write_gguf(tmp_path / "weights.gguf")
    for name in ("registry.ollama.ai/library/tiny/latest", "registry.ollama.ai/me/Big/7b", "hf.co/a/b/Q4"):
        ollama_store.add(models / "nested", name, model=weights)
    before = contents(models)
    assert [info.name for info in catalog.list()] == ["hf.co/a/b:Q4", "me/Big:7b", "tiny:latest"]
    for name in ("tiny", "TINY:Latest", "library/tiny", "registry.ollama.ai/library/tiny:latest"):
        assert catalog.find(name).name == catalog.resolve(name).name == "tiny:latest"
    assert catalog.find("me/big:7B").path.read_bytes() == weights.read_bytes()
    with pytest.raises(ModelNotFoundError, match="did you mean 'me/Big:7b'"):
        catalog.find("me/Big")
    with pytest.raises(InvalidRequestError, match="deletes only"):
        catalog.remove("tiny")
    assert contents(models) == before


def test_layers_become_settings_and_defaults(stored, tmp_path):
    projector = write_gguf(tmp_path / "p.gguf", "clip", **{"clip.projector_type": "mlp"})
    parameters = {"stop": ["</s>"], "num_ctx": 64, "num_gpu": -1, "num_predict": 9, "penalize_newline": True}
    model = stored(system="Be brief.", params=parameters, projector=projector, adapter=b"GGUF", license="MIT")
    assert model.defaults == {"stop": ("</s>",), "max_tokens": 9}
    assert model.settings.keys() == {"context", "system_prompt", "mmproj", "lora"}
    assert (model.settings["context"], model.settings["system_prompt"]) == (64, "Be brief.")
    assert ["`penalize_newline` left unused" in warning for warning in model.warnings] == [True]


def test_an_older_template_is_rendered_for_each_turn(stored):
    turns = ("system: s", "user: a", "user: b", "assistant: c", "user: d")
    assert prompt(stored(template=BY_TURN), *turns) == "[s]U:a\n\nb A:c</s>U:d A:"
    assert prompt(stored(template="{{ .Prompt }}="), *turns) == "a\n\nb=cd="
    opening = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}]
    assert (
        prompt(stored(template=BY_TURN, messages=opening), "system: s", "user: a") == "[s]U:x A:y</s>U:a A:"
    )


def test_a_template_sees_messages_tools_and_reasoning(stored):
    model = stored(template=WHOLE)
    called = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert prompt(model, "system: s", "user: a", called, "tool: 1", "tool: 2", tools=[TOOL]) == (
        '[s]{"name":"weather","description":"Looks up","parameters":{"type":"object","properties":{"city":'
        '{"type":"string"}}}} city=string<user>a<assistant>weather({"city":"Oslo"})<tool>1<tool>2<assistant>'
    )
    assert prompt(model, "user: a", enable_thinking=False) == "<user>a<assistant><think></think>"


@pytest.mark.parametrize(
    ("layers", "is_used", "warning"),
    [
        ({"own": "plain", "template": BY_TURN}, True, ""),
        ({"own": "plain", "template": "{{ .Prompt }}"}, False, ""),
        ({"own": "plain", "template": WHOLE, "config": {"renderer": "qwen"}}, False, ""),
        ({"own": "{{ tools }}", "template": WHOLE}, True, ""),
        ({"own": "{{ tools }}", "template": BY_TURN}, False, "only that supports tools"),
        ({"own": "plain", "template": "{{ tomorrow }}"}, False, "`tomorrow`"),
        ({"template": "{{ tomorrow }}"}, True, "Only raw prompts work"),
        ({"template": "{{ .Prompt }}", "config": {"renderer": "qwen"}}, False, "built into Ollama"),
    ],
)
def test_the_ggufs_own_template_is_used_where_it_is_the_better_one(layers, is_used, warning, stored):
    model = stored(**layers)
    assert ("chat_template" in model.settings) == is_used
    assert [warning in line for line in model.warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("keys", "evidence"),
    [
        ({"architecture": "gptoss"}, "the architecture gptoss"),
        ({"architecture": "gemma3", "tensors": ("a", "v.blk.0.ln1.weight")}, "the tensor v.blk.0.ln1.weight"),
        (
            {"architecture": "gemma3", "gemma3.rope.local.freq_base": "1"},
            "the key gemma3.rope.local.freq_base",
        ),
    ],
)
def test_a_file_for_ollamas_patched_loader_is_refused_by_its_signs(keys, evidence, stored, tmp_path):
    assert stored(model=write_gguf(tmp_path / "stock.gguf", "gemma3")).kind == "completion"
    with pytest.raises(
        ModelError, match=rf"tiny:latest .*patched llama\.cpp \(it has {evidence}\).*corral pull"
    ):
        stored(model=write_gguf(tmp_path / "patched.gguf", **keys))


def test_a_llama_3_without_its_pre_tokenizer_is_given_it(stored, tmp_path):
    keys = {"tokenizer.ggml.bos_token_id": 128000}
    old = stored(model=write_gguf(tmp_path / "old.gguf", **keys))
    assert old.settings == {"overrides": ("tokenizer.ggml.pre=str:llama-bpe",)}
    keys["tokenizer.ggml.pre"] = "smaug-bpe"
    assert stored(model=write_gguf(tmp_path / "new.gguf", **keys)).settings == {}


def test_a_model_without_usable_weights_hides_nothing(stored, catalog, models):
    stored()
    library = "registry.ollama.ai/library"
    ollama_store.add(models, f"{library}/cloud/latest", config={"remote_host": "x"})
    ollama_store.add(models, f"{library}/mlx/latest", tensor=b"x")
    ollama_store.add(models, f"{library}/cut/latest").write_text("{")
    outside = ollama_store.add(models, f"{library}/outside/latest", model=b"x")
    outside.write_text(outside.read_text().replace("sha256:", "../../"))
    faults = ("cloud model", "not JSON", "not in the GGUF format", "lacks a SHA-256 digest")
    *bad, good = catalog.list()
    assert [fault in info.problem for fault, info in zip(faults, bad, strict=True)] == [True] * 4
    assert good.problem is None
