"""Converting a folder of safetensors to GGUF, and the checkpoints that are refused."""

import json
import os
import re
import shutil
import tracemalloc

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from corral.catalog import Catalog
from corral.core.errors import InvalidRequestError, ModelError, ModelNotFoundError
from tests.catalog.checkpoints import TEMPLATE, add_modules, edit_json, save_checkpoint
from tests.catalog.ggufs import contents


def edit_tensors(folder, changes):
    tensors = {**load_file(folder / "model.safetensors"), **changes}
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / "model.safetensors")


def strings(path, prefix):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if key.startswith(prefix)}


def test_a_folder_is_converted_once_and_never_written_to(catalog, checkpoint, home, steps):
    before = contents(checkpoint)
    model = catalog.resolve(str(checkpoint))
    assert (model.name, model.path.is_relative_to(home)) == ("tiny", True)
    assert steps[-1].done_bytes == steps[-1].total_bytes > 0

    steps.clear()
    assert catalog.resolve(f"{checkpoint}:q8_0") == catalog.resolve("tiny") == catalog.find("tiny") == model
    assert (steps, contents(checkpoint)) == ([], before)


def test_each_quant_is_stored_apart(catalog, checkpoint):
    catalog.resolve(str(checkpoint))
    catalog.resolve("tiny:f16")
    assert [(info.name, info.quantization) for info in catalog.list()] == [
        ("tiny", "Q8_0"),
        ("tiny:F16", "F16"),
    ]
    with pytest.raises(ModelNotFoundError, match=r"has no Q4_K_M.*:F16, :Q8_0"):
        catalog.resolve(f"{checkpoint}:Q4_K_M")


def test_a_changed_folder_is_converted_again(catalog, checkpoint):
    old = catalog.resolve(str(checkpoint))
    edit_json(checkpoint / "config.json", max_position_embeddings=1024)
    with pytest.raises(ModelError, match="has changed since"):
        catalog.find("tiny")
    catalog.resolve("tiny")
    assert [info.trained_context for info in catalog.list()] == [1024]
    assert not old.path.exists()


def test_a_conversion_outlives_its_folder(catalog, checkpoint):
    model = catalog.resolve(str(checkpoint))
    shutil.rmtree(checkpoint)
    assert catalog.resolve("tiny") == model


def test_removing_a_conversion_leaves_the_folder(catalog, checkpoint):
    before = contents(checkpoint)
    catalog.resolve(str(checkpoint))
    assert catalog.remove(str(checkpoint)) > 0
    with pytest.raises(InvalidRequestError, match="your own folder"):
        catalog.remove(str(checkpoint))
    assert (catalog.list(), contents(checkpoint)) == ([], before)


def test_only_resolve_converts_a_listed_folder(catalog, checkpoint, models, steps):
    checkpoint.rename(models / "tiny")
    assert "corral pull" in catalog.list()[0].problem
    with pytest.raises(ModelError, match="has not been converted"):
        catalog.find("tiny")
    with pytest.raises(ModelNotFoundError, match=r"corral pull .*/models/tiny`"):
        catalog.describe("tiny")
    assert steps == []
    catalog.resolve("tiny")
    assert [(info.name, info.problem, info.kind) for info in catalog.list()] == [("tiny", None, "chat")]


def test_a_folder_with_a_name_that_is_not_utf8(catalog, checkpoint):
    folder = checkpoint.rename(checkpoint.with_name(os.fsdecode(b"caf\xe9")))
    assert catalog.resolve(str(folder)) == catalog.find(folder.name)


def test_the_chat_template_is_found_in_each_place(catalog, checkpoint):
    def templates():
        return strings(catalog.resolve(str(checkpoint)).path, "tokenizer.chat_template")

    edit_json(checkpoint / "tokenizer_config.json", chat_template="older")
    assert templates() == {"tokenizer.chat_template": TEMPLATE}
    (checkpoint / "chat_template.jinja").unlink()
    assert templates() == {"tokenizer.chat_template": "older"}
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    edit_json(checkpoint / "tokenizer_config.json", chat_template=named)
    assert templates() == {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}


def test_memory_stays_near_one_tensor(home, tmp_path):
    folder = save_checkpoint(tmp_path / "deep", hidden_size=256, intermediate_size=1024, num_hidden_layers=32)
    Catalog(home, progress=lambda _: None).resolve(f"{folder}:F16")  # Its imports are not to be counted.
    tracemalloc.start()
    try:
        model = Catalog(home, progress=lambda _: None).resolve(str(folder))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < model.path.stat().st_size / 5


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def tokenizer(**changes):
    return lambda folder: edit_json(folder / "tokenizer.json", **changes)


def tensor(name, values):
    return lambda folder: edit_tensors(folder, {name: values})


def truncated(name):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size // 2)


def scaling(**settings):
    return config(rope_parameters={"factor": 2.0, **settings})


def unflagged_marker(folder):
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"500": {"content": "<|user|>"}})


def test_a_turn_marker_is_a_control_token_even_if_unflagged(catalog, checkpoint):
    unflagged_marker(checkpoint)
    (types,) = strings(catalog.resolve(str(checkpoint)).path, "tokenizer.ggml.token_type").values()
    assert types[500:502] == [gguf.TokenType.CONTROL, gguf.TokenType.UNUSED]


REFUSALS = {
    "MambaForCausalLM": config(architectures=["MambaForCausalLM"]),
    "quantization_config": config(quantization_config={"quant_method": "awq"}),
    "auto_map": config(auto_map={"AutoModel": "mine.Model"}),
    "hidden_act='relu'": config(hidden_act="relu"),
    "use_sliding_window=True": config(architectures=["Qwen2ForCausalLM"], use_sliding_window=True),
    "several labels": config(architectures=["BertForSequenceClassification"], id2label={0: "no", 1: "yes"}),
    "hidden_size": config(hidden_size="wide"),
    "the model has 300 tokens": config(vocab_size=300),
    "has the shape": config(intermediate_size=128),
    "dynamic RoPE": scaling(rope_type="dynamic"),
    "beta_fast=16": scaling(rope_type="yarn", beta_fast=16),
    "attention_factor=1.5": scaling(rope_type="yarn", attention_factor=1.5),
    "end-of-generation": config(eos_token_id=[2, 3, 4, 5]),
    "pre-tokenizer.*Whitespace": tokenizer(pre_tokenizer={"type": "Whitespace"}),
    "pre-tokenizer.*add_prefix_space": tokenizer(
        pre_tokenizer={"type": "ByteLevel", "add_prefix_space": True}
    ),
    r"pre-tokenizer.*\[\]": tokenizer(pre_tokenizer=None),
    "normalizer.*Lowercase": tokenizer(normalizer={"type": "Lowercase"}),
    "RobertaProcessing": tokenizer(post_processor={"type": "RobertaProcessing"}),
    "TemplateProcessing": tokenizer(
        post_processor={"type": "TemplateProcessing", "single": [{"SpecialToken": {}}], "special_tokens": {}}
    ),
    "Unigram": tokenizer(model={"type": "Unigram", "vocab": []}),
    "rstrip": tokenizer(added_tokens=[{"id": 500, "content": "<x>", "rstrip": True}]),
    "Dense module": lambda folder: add_modules(folder, "Pooling", "Dense", pooling_mode="mean"),
    "max_tokens": lambda folder: add_modules(folder, "Pooling", pooling_mode_max_tokens=True),
    "lm_head.weight is missing": tensor("lm_head.weight", None),
    "no place for its tensor extra.weight": tensor("model.extra.weight", np.ones(4, np.float32)),
    "is I32": tensor("model.norm.weight", np.ones(64, np.int32)),
    "NaN": tensor("model.layers.1.input_layernorm.weight", np.full(64, np.nan, np.float32)),
    "model.safetensors is truncated": truncated("model.safetensors"),
    "tokenizer.json is truncated": truncated("tokenizer.json"),
    "has no tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_would_come_out_wrong_is_refused_by_name(reason, catalog, checkpoint, home):
    REFUSALS[reason](checkpoint)
    with pytest.raises(ModelError) as raised:
        catalog.resolve(f"{checkpoint}:Q8_0")
    folder, _, fault = str(raised.value).partition(checkpoint.name)
    assert re.search(reason, fault)
    assert (folder, "\n" in fault) == (f"{checkpoint.parent}/", False)
    assert not any(contents(home).values())


def test_a_missing_shard_is_named(catalog, checkpoint):
    (checkpoint / "model.safetensors").rename(checkpoint / "one.safetensors")
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match=r"has no two\.safetensors"):
        catalog.resolve(str(checkpoint))
