"""The choice of a backend for a model: llama.cpp, transformers or an external one."""

import shutil
import sys

import pytest

from corral.backends.registry import loader_for
from corral.catalog import Catalog
from corral.catalog.model import metadata_of
from corral.config.load_spec import LoadSpec, Reference
from corral.config.model import Settings
from corral.core.errors import InvalidRequestError, ModelError
from tests.catalog.checkpoints import add_modules, edit_json


@pytest.fixture
def gptj(checkpoint, models):
    edit_json(checkpoint / "config.json", architectures=["GPTJForCausalLM"], model_type="gptj")
    return shutil.copytree(checkpoint, models / "gptj")


def test_a_folder_that_cannot_be_converted_goes_to_transformers(catalog, gptj):
    (info,) = catalog.list()
    assert (info.name, info.backend, info.kind, info.problem) == ("gptj", "transformers", "chat", None)
    assert (info.architecture, info.quantization, info.trained_context) == ("gptj", "float32", 256)
    assert catalog.find("gptj").path == catalog.resolve(str(gptj)).path == gptj / "config.json"


def test_of_several_chat_templates_the_default_one_is_shown(catalog, gptj):
    (gptj / "chat_template.jinja").unlink()
    named = [{"name": "rag", "template": "{{ documents }}"}, {"name": "default", "template": "{{ 1 }}"}]
    edit_json(gptj / "tokenizer_config.json", chat_template=named)
    assert metadata_of(catalog.describe("gptj"))["tokenizer.chat_template"] == "{{ 1 }}"


def test_a_convertible_checkpoint_runs_unconverted_only_if_asked(catalog, home, checkpoint):
    assert catalog.describe(catalog.resolve(str(checkpoint)).name).backend == "llama-cpp"
    asking = Catalog(home, settings=Settings(backend="transformers"))
    assert (
        catalog.resolve("tiny:safetensors").path == asking.resolve("tiny").path == checkpoint / "config.json"
    )


def test_a_repository_is_stored_unconverted_and_can_be_removed(catalog, hub, checkpoint):
    edit_json(checkpoint / "config.json", architectures=["MPNetModel"])
    add_modules(checkpoint, "Pooling", pooling_mode_cls_token=True)
    (checkpoint / "pytorch_model.bin").write_text("a pickle")
    shutil.copytree(checkpoint, hub.root / "owner/encoder")
    file = catalog.resolve("owner/encoder")
    assert (file.name, file.kind, file.settings) == ("owner/encoder", "embedding", {"pooling": "cls"})
    assert "pytorch_model.bin" not in [name for name, _ in hub.downloads]
    assert catalog.find("owner/encoder:safetensors") == file
    assert catalog.remove("owner/encoder") > (checkpoint / "model.safetensors").stat().st_size


@pytest.mark.parametrize("name", ["gpt4all-j", "gptj", "rwkv"])
def test_an_old_name_leads_to_the_backend_that_can_load_the_files(catalog, models, gptj, dense, name):
    for model, weights in (("a", gptj), ("b", dense)):
        (models / f"{model}.yaml").write_text(f"backend: {name}\nmodel: {weights}")
    assert [catalog.describe(model).backend for model in "ab"] == ["transformers", "llama-cpp"]


def test_a_backend_that_cannot_load_the_files_is_a_problem(catalog, models, dense):
    (models / "a.yaml").write_text(f"backend: autogptq\nmodel: {dense}")
    assert "`backend` is autogptq, which cannot load" in catalog.describe("a").problem


def test_an_external_backend_must_be_declared_and_not_by_the_models_file(catalog, home, models):
    (models / "a.yaml").write_text("backend: vllm\nmodel: owner/x\nexternal_grpc_backends: vllm:/bin/true")
    assert "--external-grpc-backends vllm:" in catalog.describe("a").problem
    file = Catalog(home, [models], settings=Settings(external_grpc_backends="a:b,vllm:host:1")).find("a")
    assert (file.reference, file.settings) == (Reference("owner/x", models), {"backend": "vllm"})
    assert "never starts a program" in file.warnings[0]
    with pytest.raises(InvalidRequestError, match="not name:host:port"):
        Settings.from_keywords({"external_grpc_backends": "vllm"})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, r"pip install 'torch>=[^']+' 'transformers>=[^']+'$"),
        ({"backend": "own", "external_grpc_backends": "own:localhost:1"}, r"pip install 'grpcio.* 'grpcio"),
        ({"backend": "whisper"}, "no backend 'whisper'"),
        ({"backend": "llama-cpp"}, "llama-cpp cannot load"),
    ],
)
def test_a_backend_that_is_not_there_says_how_to_get_it(gptj, monkeypatch, settings, cause):
    for module in ("torch", "grpc"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModelError, match=cause):
        loader_for(LoadSpec([gptj / "config.json"], "chat", None, gptj, Settings(**settings)), 2**40)


def test_no_weights_are_downloaded_for_a_backend_that_is_not_installed(catalog, hub, checkpoint, monkeypatch):
    shutil.copytree(checkpoint, hub.root / "owner/model")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModelError, match="needs the transformers extra"):
        catalog.resolve("owner/model:safetensors")
    assert "model.safetensors" not in [name for name, _ in hub.downloads]
