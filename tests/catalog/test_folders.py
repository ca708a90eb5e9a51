"""Nested folders, projectors, Hugging Face's cache, and the models that Corral creates."""

import itertools
import json
import shutil

import pytest

from corral.catalog import Catalog
from corral.catalog.weights import header
from corral.core.errors import InvalidRequestError, ModelNotFoundError
from tests import tiny
from tests.catalog.ggufs import contents, write_gguf


def test_nested_files_are_listed_once_whatever_the_links(catalog, models):
    deep = write_gguf(models / "owner/repo/Q8_0/deep.GGUF")
    write_gguf(models / "a/model.gguf")
    second = write_gguf(models / "b/model.gguf")
    write_gguf(models / ".hidden/secret.gguf")
    (models / "a/config.yaml").write_text("not: a model")
    (models / "owner/repo/loop").symlink_to(models)
    (models / "self").symlink_to(models / "self")
    assert [(info.name, info.problem) for info in catalog.list()] == [
        ("b/model", None),
        ("deep", None),
        ("model", None),
    ]
    assert catalog.find("b/model.gguf").path == second
    assert catalog.find("deep:latest").path == catalog.find("owner/repo/Q8_0/deep").path == deep


def test_a_projector_that_cannot_be_used_leaves_the_model_usable(catalog, models):
    write_gguf(models / "repo/Q8_0/vision.gguf", **{"llama.embedding_length": 64})
    projector = write_gguf(models / "repo/mmproj.gguf", "clip", **{"clip.vision.projection_dim": 64})
    assert catalog.find("vision").settings == {"mmproj": str(projector)}
    write_gguf(projector, "clip", tensors="abc", **{"clip.vision.projection_dim": 32})
    assert "for a model of another size" in catalog.find("vision").warnings[0]
    projector.write_bytes(b"")
    assert catalog.find("vision").settings == {}


def test_hugging_faces_cache_is_used_in_place(catalog, models, hub, home):
    repository = models / "hub/models--acme--model-GGUF"
    for commit, name in (("new", "m-Q4_K_M"), ("old", "m-Q4_K_M"), ("old", "m-Q8_0"), ("new", "mmproj-F16")):
        (link := repository / "snapshots" / commit / f"{name}.gguf").parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(write_gguf(repository / "blobs" / (commit + name)))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("new")
    assert [info.name for info in catalog.list()] == ["acme/model-GGUF", "acme/model-GGUF:Q8_0"]
    model = catalog.resolve("acme/model-gguf:q4_k_m")
    assert model.path == repository / "snapshots/new/m-Q4_K_M.gguf"
    assert model.settings == {"mmproj": str(repository / "snapshots/new/mmproj-F16.gguf")}
    assert (hub.requests, (home / "store").exists()) == (0, False)


def test_cached_safetensors_are_converted_without_a_download(catalog, models, hub, checkpoint):
    shutil.copytree(checkpoint, models / "models--acme--tiny/snapshots/abc")
    before = contents(models)
    assert "run `corral pull acme/tiny`" in catalog.list()[0].problem
    model = catalog.resolve("acme/tiny")
    assert [(info.name, info.path) for info in catalog.list()] == [("acme/tiny", model.path)]
    assert (hub.requests, contents(models)) == (0, before)


def test_allowing_downloads_allows_no_path(catalog, hub, tmp_path, monkeypatch):
    write_gguf(hub.root / "acme/model/model.gguf")
    outside = write_gguf(tmp_path / "local/folder/outside.gguf")
    monkeypatch.chdir(tmp_path)
    for name in (str(outside), "local/folder", "../local/folder/outside.gguf"):
        with pytest.raises(ModelNotFoundError):
            catalog.find(name, download=True)
    assert catalog.find("acme/model", download=True).name == "acme/model"


def test_a_later_listing_opens_only_the_models_that_changed(catalog, home, models, monkeypatch):
    first, second = write_gguf(models / "first.gguf"), write_gguf(models / "second.gguf")
    listed = catalog.list()
    write_gguf(second, "qwen2", rows=1)
    with monkeypatch.context() as patch:
        opened, read = [], header.read_header
        patch.setattr(header, "read_header", lambda path: opened.append(path) or read(path))
        again = Catalog(home, [models]).list()
    assert (opened, again[0], again[1].architecture) == ([second], listed[0], "qwen2")
    (home / "headers.cache").write_bytes(b"\xc1damaged")
    assert Catalog(home, [models]).list()[0].path == first


def test_a_created_model_is_listed_copied_and_removed(catalog, home, models):
    weights = tiny.write(models / "weights.gguf")
    (models / "base.yaml").write_text(
        "model: weights.gguf\nthreads: 2\nstop: x\ntemplate: {chat: '{{.Input}}:'}"
    )
    base, before = catalog.find("base"), contents(models)
    made = catalog.create(
        "me/Poet:latest", "base", system_prompt="1e3", num_ctx=64, stop="no", keep_alive="5m"
    )
    assert made.settings == {**base.settings, "system_prompt": "1e3", "context": 64, "keep_alive": 300}
    assert (made.path, made.defaults, made.warnings) == (weights, {"stop": ("no",)}, ())

    assert Catalog(home, [models]).create("copy", "me/poet").settings == made.settings
    assert catalog.create("me/poet", "weights").settings == {}
    catalog.remove("ME/poet:latest")
    assert [info.name for info in catalog.list()] == ["base", "copy", "weights"]
    assert contents(models) == before


@pytest.mark.parametrize(
    ("name", "values", "fault"),
    [
        ("../x", {}, "cannot be a model's name"),
        ("weights", {}, "already has the name"),
        ("x", {"contxt": 64}, "Did you mean 'context'"),
        ("x", {"mmproj": "gone.gguf"}, "^x: `mmproj` names 'gone.gguf'"),
    ],
)
def test_a_model_that_could_not_be_used_is_not_created(name, values, fault, catalog, home, models):
    write_gguf(models / "weights.gguf")
    with pytest.raises(InvalidRequestError, match=fault):
        catalog.create(name, "weights", **values)
    assert contents(home) == {}


JUNK = [
    -1,
    1e999,
    True,
    "x",
    "\0",
    "\ud800",
    "../",
    "~no/x",
    "hf://a",
    "{",
    [[]],
    [0, "x"],
    [{"a": 1}],
    {"a": [1]},
]
YAML_KEYS = """name model version backend parameters options overrides template roles system_prompt grpc stop lora
    mmproj chat_template prompt_cache_path context_size known_usecases download_files registration tools samplers"""
KOBOLD_KEYS = """model_param usecuda quantkv ropeconfig lora overridekv moeexperts batchsize gendefaults jinja_kwargs
    chatcompletionsadapter noshift draftmodel flashattention"""


def test_no_value_of_any_key_breaks_the_listing(catalog, models):
    write_gguf(models / "weights.gguf")
    cases = [("yaml", key) for key in YAML_KEYS.split()] + [("kcpps", key) for key in KOBOLD_KEYS.split()]
    for number, ((suffix, key), value) in enumerate(itertools.product(cases, JUNK)):
        (models / f"{number}.{suffix}").write_text(json.dumps({"model": "weights.gguf", key: value}))
    listed = catalog.list()
    assert len(listed) == len(cases) * len(JUNK) + 1
    assert [info.problem for info in listed if info.problem and str(models) not in info.problem] == []
