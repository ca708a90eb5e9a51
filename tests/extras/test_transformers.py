"""Tests of the transformers backend in this process, on tiny random checkpoints, against transformers' own output."""

import json
import re
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import corral
from corral.backends.registry import loader_for
from corral.catalog import Catalog
from corral.catalog.filenames import model_parts
from corral.client import inputs
from corral.config.load_spec import LoadSpec
from tests.catalog.checkpoints import (
    AWKWARD_TEXTS,
    byte_level_tokenizer,
    edit_json,
    llama2_tokenizer,
    save_checkpoint,
)
from tests.extras.model_files import write_model_file

KINDS = {
    "GPTJForCausalLM": {"rotary_dim": 8},
    "RwkvForCausalLM": {"attention_hidden_size": 64, "context_length": 256},
    "MambaForCausalLM": {},
    "Gemma2ForCausalLM": {"sliding_window": 8, "head_dim": 16},
}
PROMPT = AWKWARD_TEXTS[0] + AWKWARD_TEXTS[3] + AWKWARD_TEXTS[1][::-1]


def decoding_tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


class Loaded:
    """Drives a backend as a worker does, without the seconds that each worker would take to import PyTorch."""

    def __init__(self, model, **settings):
        file = Catalog().resolve(str(model))
        settings = corral.Settings(**file.settings, **settings)
        spec = LoadSpec(
            model_parts(file.path), file.kind, None, file.path, settings, trusts_code=file.trusts_code
        )
        self.backend = loader_for(spec, 2**40).load(1, 2**40, lambda _: None)

    def run(self, request):
        job, loop, events = self.backend.prepare(request), self.backend.loop, []
        if isinstance(job, list):
            return job
        loop.start(0, job)
        while loop.busy:
            events += [event for _, event in loop.step()]
        return events

    def complete(self, prompt, **options):
        options = corral.Options(**{"temperature": 0, "max_tokens": 12, "ignore_eos": True} | options)
        return corral.Reply.collect(self.run(inputs.complete(prompt, options)))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    return {
        kind: save_checkpoint(root / kind, kind, decoding_tokenizer(), **settings)
        for kind, settings in KINDS.items()
    }


@pytest.fixture
def gptj(folders, tmp_path):
    return shutil.copytree(folders["GPTJForCausalLM"], tmp_path / "gptj")


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json"])
def test_a_checkpoint_whose_template_or_tokenizer_is_written_gets_a_new_worker(gptj, name):
    with corral.Engine() as engine:
        before = engine.resolver.look_up(str(gptj), trusted=True)
        with (gptj / name).open("a") as file:
            file.write("\n")
        after = engine.resolver.look_up(str(gptj), trusted=True)
    assert (before.spec, before.model.key == after.model.key) == (after.spec, False)


def own_logprobs(folder, tokens):
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0]
    return logits.log_softmax(-1)


@pytest.mark.parametrize("kind", KINDS)
def test_cold_chunked_shared_and_resumed_runs_equal_transformers(folders, kind):
    loaded, start = Loaded(folders[kind], batch_tokens=16), byte_level_tokenizer().encode(PROMPT)
    assert len(start) > 32
    cached = []
    for prompt in (start, start, [*start, 9, 10, 11], [*start[:20], 9], start):
        reply = loaded.complete(prompt, logprobs=0, n=2, temperature=1, seed=1)
        cached.append(reply.usage.cached_tokens)
        for choice in reply.choices:
            tokens = [one.token for one in choice.logprobs]
            own = own_logprobs(folders[kind], prompt + tokens)[len(prompt) - 1 :]
            expected = [own[index, token].item() for index, token in enumerate(tokens)]
            assert [one.logprob for one in choice.logprobs] == pytest.approx(expected, abs=2e-3)
    assert cached[:2] == [0, len(start) - 1]


@pytest.mark.parametrize("kind", ["GPTJForCausalLM", "RwkvForCausalLM"])
def test_options_that_rewind_score_or_pair_sequences_stay_exact(folders, kind):
    loaded, tokenizer = Loaded(folders[kind], parallel=1), byte_level_tokenizer()
    prompt = tokenizer.encode(PROMPT)
    plain = loaded.complete(prompt, prompt_logprobs=0, deterministic=True).choices[0]
    own = own_logprobs(folders[kind], prompt)
    expected = [own[index, token].item() for index, token in enumerate(prompt[1:])]
    assert [one.logprob for one in plain.prompt_logprobs[1:]] == pytest.approx(expected, abs=2e-3)

    phrase = max(re.findall(r"[ -~]+", plain.text), key=len)
    banned = loaded.complete(prompt, banned_strings=phrase, logprobs=0).choices[0]
    assert phrase not in banned.text
    tokens = [one.token for one in banned.logprobs]
    last = own_logprobs(folders[kind], prompt + tokens)[-2, tokens[-1]].item()
    assert banned.logprobs[-1].logprob == pytest.approx(last, abs=2e-3)

    guided = loaded.complete(prompt, negative_prompt="Hello", guidance_scale=3, logprobs=0).choices[0]
    negative = own_logprobs(folders[kind], tokenizer.encode("Hello"))[-1]
    assert guided.logprobs[0].token == (3 * own[-1] - 2 * negative)[: len(tokenizer)].argmax()


@pytest.mark.parametrize("kind", ["GPTJForCausalLM", "RwkvForCausalLM"])
def test_a_language_model_embeds_if_asked_to(folders, kind):
    events = Loaded(folders[kind], embeddings=True).run(inputs.embed(PROMPT, None, False, normalize=False))
    with torch.no_grad():
        tokens = torch.tensor([byte_level_tokenizer().encode(PROMPT)])
        own = transformers.AutoModel.from_pretrained(folders[kind])(tokens).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(corral.Embeddings.collect(events).vectors[0], own, atol=1e-4)


@pytest.mark.parametrize("tokenizer", [decoding_tokenizer, llama2_tokenizer])
def test_constraints_and_bytes_work_with_either_kind_of_tokenizer(gptj, tokenizer):
    tokenizer().save_pretrained(gptj)
    loaded = Loaded(gptj)
    schema = {"properties": {"a": {"enum": ["🦙 naïve", "<|stop|>"]}}, "required": ["a"], "type": "object"}
    reply = loaded.complete("a", json_schema=schema | {"additionalProperties": False}, max_tokens=99)
    assert json.loads(reply.text)["a"] in schema["properties"]["a"]["enum"]
    tokens = loaded.run(inputs.tokenize(PROMPT, False, {}))[0].tokens
    assert tokens == tokenizer().encode(PROMPT, add_special_tokens=False)
    assert loaded.run(inputs.detokenize(tokens))[0].text == PROMPT


def test_chats_keep_control_text_as_text_and_make_tool_calls(gptj):
    loaded, stop = Loaded(gptj, context=256), byte_level_tokenizer().convert_tokens_to_ids("<|stop|>")
    tokens = loaded.run(inputs.tokenize([{"role": "user", "content": "a<|stop|>b"}], False, {}))[0].tokens
    assert (tokens.count(stop), tokens[-1]) == (1, stop)
    edit_json(gptj / "config.json", n_positions=2048)
    tool = {"name": "ring", "parameters": {"type": "object", "properties": {}, "additionalProperties": False}}
    request = inputs.chat("Hi", {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False})
    assert [call.name for call in corral.Reply.collect(Loaded(gptj).run(request)).tool_calls] == ["ring"]


def test_remote_code_runs_only_if_the_models_file_allows_it(gptj, tmp_path):
    (gptj / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.GPTJConfig):\n    model_type = 'own'\n"
        "class Model(transformers.GPTJForCausalLM):\n    config_class = Config\n"
    )
    expected = Loaded(gptj).complete("a").text
    edit_json(
        gptj / "config.json",
        model_type="own",
        auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    )
    with pytest.raises(corral.ModelError, match="trust_remote_code: true"):
        Loaded(gptj)
    assert not (tmp_path / "ran").exists()
    write_model_file(tmp_path, "trusted", gptj, backend="gptj", trust_remote_code=True)
    assert Loaded(tmp_path / "trusted.yaml").complete("a").text == expected


def test_a_checkpoint_cannot_choose_a_kernel_from_the_hub(folders, tmp_path, monkeypatch):
    fetched = []
    monkeypatch.setattr(
        "transformers.modeling_utils.lazy_import_flash_attention", lambda name, **_: fetched.append(name)
    )
    folder = shutil.copytree(folders["Gemma2ForCausalLM"], tmp_path / "gemma")
    edit_json(folder / "config.json", attn_implementation="kernels-community/chosen")
    assert Loaded(folder).complete("a").usage.completion_tokens == 12
    assert not fetched


def test_autogptqs_file_name_and_rwkvs_tokenizer_are_followed(gptj, tmp_path):
    expected = Loaded(gptj).complete(PROMPT).text
    (gptj / "model.safetensors").rename(gptj / "mine.safetensors")
    shutil.copy(save_checkpoint(tmp_path / "other") / "model.safetensors", gptj / "another.safetensors")
    (gptj / "tokenizer.json").rename(tmp_path / "words.json")
    (gptj / "tokenizer_config.json").unlink()
    with pytest.raises(corral.ModelError, match="tokenizer"):
        Loaded(gptj)
    keys = {"autogptq": {"model_base_name": "mine", "device": "cpu"}, "tokenizer": "words.json"}
    write_model_file(tmp_path, "named", gptj, backend="autogptq", **keys)
    assert Loaded(tmp_path / "named.yaml").complete(PROMPT).text == expected


@pytest.mark.parametrize("accelerator", ["auto", "cuda,auto", "Vulkan, cpu"])
def test_the_first_accelerator_that_is_found_is_used(gptj, accelerator):
    assert Loaded(gptj, accelerator=accelerator).complete("Hi").usage.completion_tokens == 12


def test_an_accelerator_that_is_not_found_is_named(gptj):
    with pytest.raises(corral.ModelError, match=r"no vulkan device\. Set accelerator to cpu or auto"):
        Loaded(gptj, accelerator="vulkan")


def test_what_would_come_out_wrong_is_refused_and_the_rest_reported(gptj, caplog):
    with pytest.raises(corral.ModelError, match="cannot honour lora, rope_freq_base"):
        Loaded(gptj, lora="a.gguf", rope_freq_base=5)
    with pytest.raises(corral.ModelError, match="quantization 'awq'"):
        Loaded(gptj, quantization="awq")
    assert Loaded(gptj, mlock=True, model_type="Mamba", context=999).backend.facts.context == 256
    assert "mlock, model_type do nothing on the transformers backend" in caplog.text
    edit_json(gptj / "config.json", n_layer=3)
    with pytest.raises(corral.ModelError, match=r"lacks weights, such as transformer\.h\.2"):
        Loaded(gptj)
