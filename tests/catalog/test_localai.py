"""LocalAI's YAML, which is our own model file too."""

import re

import pytest

import corral
from corral.catalog import Catalog
from corral.core.errors import ModelError, ModelNotFoundError
from tests.catalog.ggufs import contents, write_gguf
from tests.catalog.rendering import CALL, TOOL, prompt, render

FULL = """\
name: story
backend: llama-cpp
context_size: 4096
threads: 0
f16: true
mmlock: true
gpu_layers: -1
main_gpu: 0
flash_attention: off
yarn_ext_factor: 0
lora_adapter: extra/tune.gguf
lora_scale: 0.5
prompt_cache_path: cache/story
stopwords: ["</s>", 3.10, "\\n"]
mirostat: 2
options: ["parallel:2", context_shift, "cache_ram:64"]
grpc:
  attempts: 3
parameters:
  model: weights.gguf
  temperature: 0
  max_tokens: 0
  tfz: 0.9
  seed: -1
  rope_freq_base: 1e6
template:
  chat: chat
"""


@pytest.fixture
def describe(catalog, models):
    """Writes `model.yaml` for the weights beside it, and finds it."""
    write_gguf(models / "weights.gguf")

    def write(text):
        (models / "model.yaml").write_text("parameters: {model: weights.gguf}\n" + text)
        return catalog.find("model")

    return write


@pytest.fixture
def full(models):
    write_gguf(models / "weights.gguf")
    write_gguf(models / "extra/tune.gguf")
    (models / "chat.tmpl").write_text("{{.Input}}\nBot:")
    (models / "full.yaml").write_text(FULL)
    return models / "full.yaml"


def test_localais_keys_become_settings_and_defaults(catalog, models, full):
    before = contents(models)
    model = catalog.find("story")
    assert (model.path, model.kind, model.source, model.warnings) == (
        models / "weights.gguf",
        "chat",
        full,
        (),
    )
    assert {name: value for name, value in model.settings.items() if name != "chat_template"} == {
        "context": 4096,
        "f16": True,
        "mlock": True,
        "gpu_layers": 999,
        "main_gpu": 0,
        "flash_attention": False,
        "lora": (str(models / "extra/tune.gguf"),),
        "lora_scale": (0.5,),
        "prompt_cache_path": str(models / "cache/story"),
        "parallel": 2,
        "context_shift": True,
        "cache_ram": 64 * 2**20,
        "grpc_attempts": 3,
        "rope_freq_base": 1e6,
    }
    assert model.defaults == {
        "stop": ("</s>", "3.10", "\n"),
        "mirostat": 2,
        "temperature": 0,
        "tfs": 0.9,
        "seed": None,
    }
    assert catalog.describe("story").settings == model.settings
    assert contents(models) == before


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: re.sub(r": ([-\d.e]+|true)$", r': "\1"', text, flags=re.MULTILINE).encode(),
        lambda text: text.replace("extra/", "extra\\").replace("cache/", "cache\\").encode(),
        lambda text: text.replace("threads: 0", "threads:\nmmproj: ''\nroles:\ncutstrings:\n-").encode(),
    ],
    ids=["mark", "crlf", "utf-16", "quotes", "backslashes", "blanks"],
)
def test_a_file_means_the_same_however_it_was_saved(save, catalog, models, full):
    clean = catalog.find("story")
    for path in (full, models / "chat.tmpl"):
        path.write_bytes(save(path.read_text()))
    assert catalog.find("story") == clean


def test_our_own_names_work_too(describe, models):
    (models / "own.jinja").write_text("{{ messages }}", encoding="utf-16")
    model = describe(
        "version: 1\ncontext: 64\nchat_template: own.jinja\nreasoning_effort: low\nsystem_prompt: 42"
    )
    assert model.settings == {"context": 64, "chat_template": "{{ messages }}", "system_prompt": "42"}
    assert model.defaults == {"reasoning_effort": "low"}


def test_a_key_without_effect_is_reported(describe, models):
    model = describe("context_szie: 9\ncontext: 64\ncontext_size: 32\ntemplate: {chta: x}\nfunction: {a: 1}")
    assert model.settings == {"context": 64}
    assert [warning.removeprefix(f"{models}/model.yaml, ") for warning in model.warnings] == [
        "line 2: `context_szie` left unused: there is no such key (did you mean `context_size`?).",
        "line 4: `context_size` left unused: `context` in line 3 sets the same thing.",
        "line 6: `function` left unused: Corral finds the format of tool calls in the template, "
        "or takes it from `tool_format`.",
        "line 5: `chta` left unused: there is no such key (did you mean `chat`?).",
    ]


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{f'*{before}, ' * 9}]\n" for before, name in zip("abcdefgh", "bcdefghi", strict=True)
)
DEEP_ALIASES = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("context_size: lots", "line 2: `context_size` is wrong: .*integer"),
        ("temperature: 0,7", "line 2: `temperature` is wrong"),
        ("x: 1\ncontext: 64\nkv_tokens: 32", "line 3: .*does not fit in a KV cache"),
        ("cutstrings: ['(']", "line 2: `cutstrings` is wrong"),
        ("mmproj: gone.gguf", "line 2: `mmproj` names 'gone.gguf', which does not exist"),
        ("draft_model: acme/draft", "line 2: `draft_model` names 'acme/draft', which does not exist"),
        ("template:\n  chat: {{.Input}}", "line 3: .*put it in quotes"),
        ("chat_template: empty.jinja", "line 2: `chat_template` names 'empty.jinja', which is empty"),
        ("template: chatml", "line 2: `template` must hold keys"),
        ("version: 2", "line 2: `version` is 2, .*upgrade"),
        ("backend: whisper", "line 2: `backend` is whisper"),
        ("disabled: yes", "line 2: `disabled` is on"),
        ("threads: 1\nthreads: 2", "line 3: `threads` is also on line 2"),
        ("name:\xa0a\nthreads: 1", "line 3: this is not YAML.*non-breaking space"),
        ("```", "line 2: this is not YAML.*Markdown fence"),
        ("roles:\n\tuser: x", "line 3: this is not YAML.*not tabs"),
        ('mmproj: "C:\\models\\x"', "line 2: this is not YAML.*single quotes"),
        ("\nname: caf\udce9", "line 3: this is not UTF-8"),
        ("\nname: \x07", "line 3: this is not YAML"),
        ("name: !!python/object/apply:os.getcwd []", "line 2: `name` has the tag"),
        ("a: &a [*a]", r"line 2: `a` refers to \*a"),
        pytest.param("a: " + "[" * 40 + "]" * 40, "line 2: `a` is nested more than 32 deep", id="nesting"),
        pytest.param(DEEP_ALIASES, "nested more than 32 deep", id="nested aliases"),
        pytest.param(BOMB, "too large once aliases are expanded", id="aliases"),
        pytest.param("#" * 5_000_000, "larger than 4 MiB", id="size"),
    ],
)
def test_a_bad_file_is_named_with_line_and_cause_and_hides_nothing(text, fault, catalog, models):
    write_gguf(models / "weights.gguf")
    (models / "bad.yaml").write_text("model: weights.gguf\n" + text, errors="surrogateescape")
    (models / "empty.jinja").touch()
    (models / "good.YML").write_text("model: weights.gguf")
    with pytest.raises(ModelError, match=rf"bad\.yaml.*{fault}") as raised:
        catalog.find("bad")
    assert [info.problem for info in catalog.list()] == [str(raised.value), None, None]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("backend: rwkv", {}),
        ("backend: cuda12-llama-cpp", {}),
        ("options: ['pooling:rank', 'n_parallel:2']", {"reranking": True, "parallel": 2}),
        ("threads: -1, n: 0, options: ['parallel:-1']", {}),
    ],
)
def test_what_localai_accepts_is_no_fault(text, settings, catalog, models):
    write_gguf(models / "weights.gguf")
    (models / "any.yaml").write_text(f"{{model: weights.gguf, {text}}}")
    model = catalog.find("any")
    assert (model.settings, model.defaults, model.warnings) == (settings, {}, ())


def test_a_prompt_cache_path_counts_where_localai_has_left_its_state(catalog, models, full):
    (models / "cache").mkdir()
    (models / "cache/story").write_text("LocalAI's")
    assert catalog.find("story").settings["prompt_cache_path"] == str(models / "cache/story")


def test_a_list_shares_keys_and_finds_weights_in_the_models_folders(home, models, tmp_path):
    weights = write_gguf(models / "weights.gguf")
    (file := tmp_path / "all.yaml").write_text(
        "- &base {name: one, context_size: 64, parameters: {model: weights.gguf}}\n"
        "- {<<: *base, name: 3.10, threads: 2}\n"
        "- just text\n"
    )
    catalog = Catalog(home, [file, models])
    assert [(info.name, info.settings) for info in catalog.list() if not info.problem] == [
        ("3.10", {"context": 64, "threads": 2}),
        ("one", {"context": 64}),
        ("weights", {}),
    ]
    assert "line 3: the entry must hold keys" in catalog.describe("all").problem
    assert catalog.resolve(f"{file}:one").path == weights
    with pytest.raises(ModelNotFoundError, match=r"several models.*:3\.10, :all, :one"):
        catalog.resolve(str(file))


def test_a_model_file_takes_its_weights_name(catalog, models):
    write_gguf(models / "phi.gguf")
    (models / "any.yaml").write_text("name: phi\nmodel: /build/models/phi.gguf\nthreads: 2")
    assert [(info.name, info.settings) for info in catalog.list()] == [
        ("phi", {"threads": 2}),
        ("phi.gguf", {}),
    ]
    assert f"so {models}/phi.gguf is used" in catalog.find("phi").warnings[0]


def test_a_change_to_any_of_a_models_files_is_seen(catalog, models, full):
    for path in (full, models / "chat.tmpl", models / "weights.gguf", models / "extra/tune.gguf"):
        before = catalog.find("story")
        assert before.is_current()
        assert catalog.find("story") == before
        path.write_bytes(path.read_bytes() + b"numa: true\n")
        assert not before.is_current()
        assert catalog.find("story") != before


def test_roles_go_straight_before_each_message(describe):
    model = describe(
        "roles: {user: 'U:', assistant: 'A: ', assistant_function_call: 'F:'}\nsystem_prompt: Be brief.\n"
        "template: {chat: '{{if not .SuppressSystemPrompt}}{{.SystemPrompt}} {{end}}{{.Input}} A:'}"
    )
    assert "system_prompt" not in model.settings
    assert prompt(model, "user: a", "assistant: b", "user: c") == "Be brief. U:a\nA: b\nU:c A:"
    called = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert prompt(model, "system: s", called) == 's\nF: {"name":"weather","arguments":{"city":"Oslo"}} A:'


def test_each_message_and_then_the_whole_has_its_template(describe):
    model = describe("""\
roles: {user: Human}
template:
  join_chat_messages_by_character: ""
  reply_prefix: "> "
  chat_message: |
    {{ if ne .RoleName "system" }}<{{ .MessageIndex }} {{ or .Role .RoleName }}>{{ .Content }}
    {{- if .FunctionCall }}{{ toJson .FunctionCall }}{{ end }}{{ if .LastMessage }}!{{ end }}{{ end -}}
  chat: |
    {{ .Input -}}
    <assistant>
  function: "{{ range .Functions }}{{ .Name }} {{ toJson .Parameters.properties }}{{ end }}{{ .Input }}"
  completion: "Go on: {{ .Input }}"
  edit: "{{ .Instruction }}: {{ .Input }}"
""")
    assert prompt(model, "system: s", "user: a", "tool: b") == "<1 Human>a<2 tool>b!<assistant>\n"
    assert prompt(model, "user: a", tools=[TOOL]) == 'weather {"city":{"type":"string"}}<0 Human>a!'
    assert render(model.settings["completion_template"], input="x") == "Go on: x"
    assert render(model.settings["completion_template"], input="x", instruction="Fix") == "Fix: x"
    assert model.defaults == {"reply_prefix": "> "}


def test_the_ggufs_own_template_can_be_asked_for(describe):
    model = describe("template: {use_tokenizer_template: true, chat: '{{ now }}'}")
    assert model.settings == {}
    assert "`chat` left unused" in model.warnings[0]


def test_a_template_named_after_the_weights_needs_no_yaml(catalog, models):
    write_gguf(models / "old.gguf")
    (models / "old.gguf.tmpl").write_text("Q: {{.Input}}\nA:")
    assert prompt(catalog.find("old.gguf"), "user: Why?") == "Q: Why?\nA:"
    (models / "old.gguf.tmpl").write_text("")
    assert "old.gguf.tmpl is empty" in catalog.find("old.gguf").warnings[0]


@pytest.mark.parametrize(
    ("slip", "cause"),
    [("'{{-.Input}}'", "line 3: the Go template cannot be read"), ("chatml", "names 'chatml.tmpl'")],
)
@pytest.mark.parametrize(("broken", "working"), [("completion", "chat"), ("chat", "completion")])
def test_a_slip_in_a_template_fails_only_the_requests_that_use_it(
    dense, models, home, broken, working, slip, cause
):
    (models / "m.yaml").write_text(
        f"model: {dense}\ntemplate:\n  {broken}: {slip}\n  {working}: 'Q: {{{{.Input}}}}'"
    )
    with corral.Engine(home=home, models_dir=models, context=256, threads=1) as engine:
        ask = {"chat": engine.chat, "completion": engine.complete}
        assert ask[working]("m", "Hi", max_tokens=0, echo=True).text == "Q: Hi"
        with pytest.raises(corral.InvalidRequestError, match=cause):
            ask[broken]("m", "Hi")
        assert cause in engine.catalog.find("m").warnings[0]


def test_the_files_of_a_models_endpoints_make_one_model(catalog, models):
    write_gguf(models / "weights.gguf")
    for endpoint, temperature in (("completions", 0.1), ("chat_completions", 0.2)):
        (models / f"{endpoint}.tmpl").write_text(f"{endpoint}: {{{{.Input}}}}")
        (models / f"{temperature}.yaml").write_text(f"""\
registration: {{model: gpt, endpoint: {endpoint}}}
local_paths: {{model: weights.gguf, template: {endpoint}, backend: llama, threads: 2}}
request_defaults:
  model: gpt
  temperature: {temperature}
  x-localai-extensions: {{top_k: 7, keep: 3, trimstrings: [x], roles: {{user: "U:"}}}}
""")
    model = catalog.find("gpt")
    assert model.defaults == {"temperature": 0.2, "top_k": 7, "n_keep": 3, "trimspace": ("x",)}
    assert prompt(model, "user: a") == "chat_completions: U: a"
    assert render(model.settings["completion_template"], input="a") == "completions: a"
    assert model.warnings == (
        f"{models}/0.1.yaml, line 5: `temperature` left unused: `temperature` in 0.2.yaml sets the same thing.",
    )


@pytest.mark.parametrize(
    "text",
    [
        "model: huggingface://acme/model/model-Q8_0.gguf",
        "model: https://huggingface.co/acme/model/resolve/main/model-Q8_0.gguf?download=true",
        "model: acme/model:Q8_0",
        "model: m.gguf\nmmproj: p.gguf\ndownload_files: [{filename: m.gguf, uri: 'hf://acme/model/model-Q8_0.gguf'}]",
    ],
)
def test_a_download_waits_until_it_is_allowed(text, catalog, models, hub):
    served = write_gguf(hub.root / "acme/model/model-Q8_0.gguf")
    write_gguf(hub.root / "acme/model/model-Q4_0.gguf")
    write_gguf(hub.root / "acme/model/mmproj-F16.gguf", "clip")
    (models / "remote.yaml").write_text(f"threads: 2\n{text}")
    with pytest.raises(ModelError, match="not stored here; run `corral pull") as raised:
        catalog.find("remote")
    assert (catalog.list()[0].problem, hub.requests) == (str(raised.value), 0)

    model = catalog.find("remote", download=True)
    assert model.path.read_bytes() == served.read_bytes()
    assert model.settings == {"threads": 2, "mmproj": str(model.path.with_name("mmproj-F16.gguf"))}
    requests = hub.requests
    assert catalog.find("remote") == catalog.resolve(str(raised.value).split("pull ")[1][:-2]) == model
    assert hub.requests == requests


def test_what_localai_downloaded_is_used_and_other_hosts_are_left_to_the_user(catalog, models):
    (models / "remote.yaml").write_text("model: https://example.invalid/files/phi.gguf")
    with pytest.raises(ModelError, match=f"save the file as {models}/phi.gguf"):
        catalog.resolve("remote")
    assert write_gguf(models / "phi.gguf") == catalog.find("remote").path
