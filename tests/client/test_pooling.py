"""Embeddings and rerank scores, against transformers."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import corral
from tests import tiny

TEXTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "Crème brûlée, naïvely!",
    "",
    "A long text that fills more than one packed step. " * 25,
    "Far too long for the window. " * 100,
]
QUERY = "How many people live in Berlin?"


def reference(kind, repository, *texts, **options):
    inputs = AutoTokenizer.from_pretrained(repository)(*texts, padding=True, return_tensors="pt", **options)
    with torch.no_grad():
        return kind.from_pretrained(repository)(**inputs), inputs["attention_mask"]


def test_embeddings_agree_with_transformers(engine, embedder):
    output, mask = reference(AutoModel, "sentence-transformers/all-MiniLM-L6-v2", TEXTS, truncation=True)
    expected = torch.nn.functional.normalize((output.last_hidden_state * mask[..., None]).sum(1))
    result = engine.embed(embedder, TEXTS, truncate=True)
    np.testing.assert_allclose(result.vectors, expected, atol=2e-3)
    assert result.usage.prompt_tokens == mask.sum()
    assert result.warning == "1 of 6 inputs were cut to 512 tokens."


def test_rerank_scores_agree_with_transformers(engine, reranker):
    output, _ = reference(
        AutoModelForSequenceClassification,
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        [QUERY] * len(TEXTS),
        TEXTS,
        truncation="only_second",
    )
    expected = output.logits[:, 0]
    results = engine.rerank(reranker, QUERY, TEXTS, truncate=True).results
    assert [ranked.index for ranked in results] == expected.argsort(descending=True).tolist()
    assert [ranked.score for ranked in results] == pytest.approx(sorted(expected.tolist())[::-1], abs=0.02)


def test_too_long_an_input_is_refused_with_both_sizes(engine, embedder, reranker):
    with pytest.raises(corral.ContextOverflowError, match=r"512 tokens.*input 5 has 702"):
        engine.embed(embedder, TEXTS)
    with pytest.raises(corral.ContextOverflowError, match="Shorten the query"):
        engine.rerank(reranker, TEXTS[-1], ["a"], truncate=True)


def test_an_argument_overrides_the_model_files_truncate(engine, embedder, reranker, tmp_path):
    for model, ask, more in ((embedder, "embed", []), (reranker, "rerank", [QUERY])):
        (file := tmp_path / f"{ask}.yaml").write_text(json.dumps({"model": str(model), "truncate": True}))
        assert "were cut" in getattr(engine, ask)(file, *more, TEXTS[-1:]).warning
        with pytest.raises(corral.ContextOverflowError):
            getattr(engine, ask)(file, *more, TEXTS[-1:], truncate=False)


def test_a_text_far_past_the_context_is_cut_as_a_shorter_one(engine, embedder, reranker):
    long, far = [TEXTS[-1]], [TEXTS[-1] * 5000]
    assert engine.embed(embedder, far, truncate=True) == engine.embed(embedder, long, truncate=True)
    assert engine.rerank(reranker, QUERY, far, truncate=True) == engine.rerank(
        reranker, QUERY, long, truncate=True
    )


def test_dimensions_cuts_and_rescales(engine, embedder):
    whole, cut = (np.array(engine.embed(embedder, "a", dimensions=size).vectors[0]) for size in (None, 8))
    np.testing.assert_allclose(cut, whole[:8] / np.linalg.norm(whole[:8]), atol=1e-6)
    with pytest.raises(corral.InvalidRequestError, match="1 to 384"):
        engine.embed(embedder, "a", dimensions=385)


def test_a_causal_embedder_gives_each_text_its_own_vector(engine, tmp_path):
    model = tiny.write(tmp_path / "last.gguf", metadata={"pooling_type": 3})
    texts = [f"text {i} " * (i % 5 + 1) for i in range(40)]
    alone = [engine.embed(model, text).vectors[0] for text in texts]
    np.testing.assert_allclose(engine.embed(model, texts).vectors, alone, atol=2e-3)
    assert not np.allclose(alone[0], alone[1], atol=0.02)


def test_an_embedder_does_not_chat(engine, embedder):
    with pytest.raises(corral.InvalidRequestError, match="only embeds text"):
        engine.chat(embedder, "a")


def test_a_reranker_whose_file_names_no_pooling_still_reranks(engine, reranker, tmp_path):
    unnamed = tmp_path / "unnamed.gguf"
    unnamed.write_bytes(reranker.read_bytes().replace(b"bert.pooling_type", b"bert.pooling_typo", 1))
    assert engine.rerank(unnamed, QUERY, TEXTS[:2]) == engine.rerank(reranker, QUERY, TEXTS[:2])


def test_input_type_warns_unless_the_model_has_prompts(engine, embedder):
    assert "name no prompts" in engine.embed(embedder, "a", input_type="query").warning
    with corral.Engine(query_prompt="query: ", threads=1) as engine:
        query, document = (engine.embed(embedder, "a", input_type=kind) for kind in ("query", "document"))
        assert (query, document) == (engine.embed(embedder, "query: a"), engine.embed(embedder, "a"))
