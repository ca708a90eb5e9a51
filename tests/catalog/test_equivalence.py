"""A converted model gives the same token ids and outputs in llama.cpp as its checkpoint does in transformers."""

import contextlib

import llama_cpp
import numpy as np
import pytest
import torch
import transformers

from tests.catalog.checkpoints import (
    AWKWARD_TEXTS,
    WORDS,
    add_modules,
    byte_level_tokenizer,
    edit_json,
    llama2_tokenizer,
    prepending_tokenizer,
    save_checkpoint,
    unigram_tokenizer,
    wordpiece_tokenizer,
)

SENTENCE = "The quick brown fox jumps over the lazy dog, and in 1969 people first walked on the Moon."
TURNS = "<|turn|>user\nHello<|stop|> world</s>\n<think>it's"


def load(path, **options):
    options = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "verbose": False, **options}
    return contextlib.closing(llama_cpp.Llama(str(path), **options))


def assert_same_ids(path, source, texts):
    reference = transformers.AutoTokenizer.from_pretrained(source)
    with load(path, vocab_only=True) as model:
        assert [model.tokenize(text.encode(), special=True) for text in texts] == reference(texts).input_ids


def logits_of(path, source, ids):
    reference = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with load(path, logits_all=True) as model, torch.no_grad():
        model.eval(ids)
        return torch.tensor(model.scores[: len(ids)]), reference(torch.tensor([ids])).logits[0]


def pooled_output(path, text):
    with load(path, embedding=True) as model:
        return np.array(model.embed(text, normalize=False))


def reference_output(model_class, source, text):
    inputs = transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt")
    with torch.no_grad():
        return model_class.from_pretrained(source, dtype=torch.float32)(**inputs)[0][0].numpy()


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **settings}}


LLAMA3 = {"original_max_position_embeddings": 64, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GENERATORS = {
    "llama": {},
    "llama-tied-bf16-sharded": {"tie_word_embeddings": True, "dtype": torch.bfloat16, "shard": "50KB"},
    "llama-f16-biases": {"attention_bias": True, "mlp_bias": True, "dtype": torch.float16},
    "llama-wide-heads": {"head_dim": 32},
    "llama-linear": rope("linear"),
    "llama-llama3": rope("llama3", **LLAMA3),
    "llama-yarn": rope("yarn", original_max_position_embeddings=64),
    "qwen2": {"kind": "Qwen2ForCausalLM"},
    "qwen2-yarn": {"kind": "Qwen2ForCausalLM", **rope("yarn", original_max_position_embeddings=64)},
    "qwen3": {"kind": "Qwen3ForCausalLM", "head_dim": 32, "tie_word_embeddings": True},
    "gpt2": {"kind": "GPT2LMHeadModel", "n_inner": 96},
    "gpt2-untied": {"kind": "GPT2LMHeadModel", "n_inner": 96, "tie_word_embeddings": False},
}
IDS = list(range(5, 505, 5))


@pytest.mark.parametrize("variant", GENERATORS)
def test_tiny_models_give_the_same_logits(variant, catalog, tmp_path):
    folder = save_checkpoint(tmp_path / "tiny", **GENERATORS[variant])
    ours, theirs = logits_of(catalog.resolve(f"{folder}:F16").path, folder, IDS)
    assert (ours - theirs).abs().max() < 0.03 * theirs.std()


@pytest.mark.parametrize("inner", [96, 80], ids=["whole-blocks", "rows-that-q8_0-cannot-hold"])
def test_q8_0_stays_close(inner, catalog, tmp_path):
    folder = save_checkpoint(tmp_path / "tiny", intermediate_size=inner)
    ours, theirs = logits_of(catalog.resolve(str(folder)).path, folder, IDS)
    assert (ours - theirs).std() < 0.05 * theirs.std()


def test_rope_settings_are_read_as_transformers_4_wrote_them(catalog, checkpoint):
    scaling = {"type": "linear", "factor": 2}
    edit_json(checkpoint / "config.json", rope_parameters=None, rope_theta=500, rope_scaling=scaling)
    ours, theirs = logits_of(catalog.resolve(f"{checkpoint}:F16").path, checkpoint, IDS)
    assert (ours - theirs).abs().max() < 0.03 * theirs.std()


def test_an_output_layer_that_is_wrongly_called_tied_is_kept(catalog, checkpoint):
    edit_json(checkpoint / "config.json", tie_word_embeddings=True)
    ours, theirs = logits_of(catalog.resolve(f"{checkpoint}:F16").path, checkpoint, IDS)
    assert (ours - theirs).abs().max() < 0.03 * theirs.std()


@pytest.mark.parametrize(
    ("kind", "make_tokenizer"),
    [
        ("Qwen2ForCausalLM", byte_level_tokenizer),
        ("Qwen3ForCausalLM", byte_level_tokenizer),
        ("LlamaForCausalLM", lambda: byte_level_tokenizer(WORDS % "{1,3}", ignore_merges=True, add_bos=True)),
        ("LlamaForCausalLM", lambda: byte_level_tokenizer(WORDS % "{1,3}")),
        ("LlamaForCausalLM", llama2_tokenizer),
        ("LlamaForCausalLM", lambda: llama2_tokenizer(add_prefix_space=False, add_eos_token=True)),
        ("LlamaForCausalLM", prepending_tokenizer),
        ("BertModel", wordpiece_tokenizer),
        ("BertModel", lambda: wordpiece_tokenizer(do_lower_case=False)),
        ("BertModel", lambda: wordpiece_tokenizer(strip_accents=False)),
        ("BertModel", unigram_tokenizer),
    ],
    ids="qwen2 qwen3 llama3 llama3-merging tinyllama no-prefix llama2 uncased cased accented unigram".split(),  # noqa: SIM905
)
def test_tiny_tokenizers_give_the_same_ids(kind, make_tokenizer, catalog, tmp_path):
    folder = save_checkpoint(tmp_path / "tiny", kind, make_tokenizer())
    texts = [*AWKWARD_TEXTS, TURNS, AWKWARD_TEXTS[0] * 1000]
    assert_same_ids(catalog.resolve(str(folder)).path, folder, texts)


def test_a_legacy_llama_tokenizer_puts_a_space_after_each_special_token(catalog, tmp_path):
    folder = save_checkpoint(tmp_path / "tiny", tokenizer=llama2_tokenizer())
    edit_json(folder / "tokenizer_config.json", legacy=True)
    assert_same_ids(catalog.resolve(str(folder)).path, folder, ["<|turn|>Hello world</s>\nit's", SENTENCE])


@pytest.mark.parametrize("make_tokenizer", [byte_level_tokenizer, llama2_tokenizer, prepending_tokenizer])
def test_tokens_turn_back_into_their_text(make_tokenizer, catalog, tmp_path):
    folder = save_checkpoint(tmp_path / "tiny", tokenizer=make_tokenizer())
    text = "".join(AWKWARD_TEXTS)
    with load(catalog.resolve(str(folder)).path, vocab_only=True) as model:
        assert model.detokenize(model.tokenize(text.encode(), add_bos=False)).decode().lstrip(" ") == text


def test_control_tokens_in_plain_text_stay_text_and_added_words_do_not(catalog, checkpoint):
    think = transformers.AutoTokenizer.from_pretrained(checkpoint).convert_tokens_to_ids("<think>")
    with load(catalog.resolve(str(checkpoint)).path, vocab_only=True) as model:
        ids = model.tokenize(b"<|turn|><think></s>", special=False)
    assert think in ids
    assert not {2, 3} & set(ids)


def test_every_declared_end_token_ends_generation(catalog, checkpoint):
    edit_json(checkpoint / "generation_config.json", eos_token_id=[3, 4])
    with load(catalog.resolve(str(checkpoint)).path, vocab_only=True) as model:
        vocabulary = llama_cpp.llama_model_get_vocab(model.model)
        assert [id for id in range(512) if llama_cpp.llama_vocab_is_eog(vocabulary, id)] == [2, 3, 4]


@pytest.mark.parametrize(
    ("kind", "pooling", "pool"),
    [
        ("BertModel", None, lambda states: states.mean(0)),
        ("BertModel", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda s: s[0]),
        ("Qwen3ForCausalLM", {"pooling_mode": "lasttoken"}, lambda states: states[-1]),
        ("XLMRobertaModel", None, lambda states: states.mean(0)),
    ],
    ids=["mean", "cls", "last", "xlm-r"],
)
def test_embedders_pool_as_their_files_say(kind, pooling, pool, catalog, tmp_path):
    folder = save_checkpoint(tmp_path / "tiny", kind)
    if pooling:
        add_modules(folder, "Transformer", "Pooling", "Normalize", **pooling)
    ours = pooled_output(catalog.resolve(f"{folder}:F16").path, SENTENCE)
    theirs = pool(reference_output(transformers.AutoModel, folder, SENTENCE))
    assert abs(ours - theirs).max() < 0.03 * theirs.std()
    assert catalog.describe(f"{folder}:F16").kind == "embedding"


def test_an_xlm_roberta_reranker_scores_a_pair(engine, tmp_path):
    folder = save_checkpoint(tmp_path / "tiny", "XLMRobertaForSequenceClassification", num_labels=1)
    pair = transformers.AutoTokenizer.from_pretrained(folder)("Hello world", SENTENCE, return_tensors="pt")
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**pair).logits.item()
    ours = engine.rerank(folder, "Hello world", [SENTENCE])
    assert (ours.usage.prompt_tokens, ours.results[0].score) == (
        pair.input_ids.numel(),
        pytest.approx(theirs, abs=0.01),
    )


def test_input_type_applies_the_prompts_of_the_checkpoint(engine, tmp_path):
    folder = save_checkpoint(tmp_path / "tiny", "BertModel")
    edit_json(folder / "config_sentence_transformers.json", prompts={"query": "ask: ", "passage": "text: "})
    assert engine.catalog.resolve(f"{folder}:safetensors").settings["query_prompt"] == "ask: "
    by_hand = [engine.embed(folder, text).vectors for text in ("ask: a", "text: a")]
    assert [engine.embed(folder, "a", input_type=kind).vectors for kind in ("query", "document")] == by_hand


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_language_models(name, real_catalog):
    path = real_catalog.resolve(name).path
    assert_same_ids(path, name, [*AWKWARD_TEXTS, "<|im_start|>user\nHi<|im_end|>\n<|endoftext|>"])
    ids = transformers.AutoTokenizer.from_pretrained(name)(SENTENCE).input_ids
    ours, theirs = (logits.log_softmax(-1) for logits in logits_of(path, name, ids))
    divergence = (theirs.exp() * (theirs - ours)).sum(-1)
    assert divergence.mean() < 0.02


def test_real_embedder(real_catalog):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    path = real_catalog.resolve(name).path
    assert_same_ids(path, name, AWKWARD_TEXTS)
    ours, theirs = (
        pooled_output(path, SENTENCE),
        reference_output(transformers.AutoModel, name, SENTENCE).mean(0),
    )
    assert ours @ theirs / np.linalg.norm(ours) / np.linalg.norm(theirs) > 0.9999


def test_real_reranker_scores_one_segment(real_catalog):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    ours = pooled_output(real_catalog.resolve(name).path, SENTENCE)[0]
    theirs = reference_output(transformers.AutoModelForSequenceClassification, name, SENTENCE)[0]
    assert ours == pytest.approx(theirs, abs=0.02)
    assert real_catalog.describe(name).kind == "rerank"
