"""/v1/embeddings and /v1/rerank."""

import base64
import struct

import openai
import pytest


def test_embeddings_as_floats_and_as_base64(client, engine, embedder):
    texts = ["a cat", "the stock market"]
    floats, packed = (
        client.embeddings.create(model="embedder", input=texts, encoding_format=form)
        for form in ("float", "base64")
    )
    assert [item.index for item in floats.data] == [0, 1]
    assert floats.usage.total_tokens == 9
    for item, twin, expected in zip(
        floats.data, packed.data, engine.embed(embedder, texts).vectors, strict=True
    ):
        assert list(struct.unpack("<384f", base64.b64decode(twin.embedding))) == item.embedding
        assert item.embedding == pytest.approx(expected, abs=1e-4)


def test_too_long_an_input_is_refused_unless_the_request_allows_truncation(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.embeddings.create(model="embedder", input="word " * 600)
    assert refusal.value.code == "context_length_exceeded"
    reply = client.embeddings.create(model="embedder", input="word " * 600, extra_body={"truncate": True})
    assert (reply.usage.prompt_tokens, reply.warning) == (512, "1 of 1 inputs were cut to 512 tokens.")


@pytest.mark.parametrize("ids", [[15339, 1917], [[15339, 1917]]])
def test_another_tokenizers_ids_are_refused(client, ids):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        client.embeddings.create(model="embedder", input=ids)


def test_rerank(server):
    documents = ["Cats purr.", {"text": "Berlin has 3.5 million inhabitants."}, "Berlin has museums."]
    body = {"model": "reranker", "query": "How many live in Berlin?", "documents": documents}
    best, second = server.http.post("/v1/rerank", json=body | {"top_n": 2, "return_documents": True}).json()[
        "results"
    ]
    assert (best["index"], best["document"], second["index"]) == (1, documents[1], 2)
    assert best["relevance_score"] > second["relevance_score"]


def test_coheres_limit_cuts_each_longer_document(server):
    def rerank(*documents, **fields):
        body = {"model": "reranker", "query": "Pets?", "documents": documents, **fields}
        return server.http.post("/v2/rerank", json=body).json()

    cut, short = (
        rerank("Cats sleep all day. " * 9999, "Dogs", max_tokens_per_doc=2),
        rerank("Cats sleep", "Dogs"),
    )
    assert (cut["results"], cut["usage"]) == (short["results"], short["usage"])
    assert cut["warning"] == "1 of 2 documents were cut to max_tokens_per_doc."
    assert rerank("Cats sleep", "Dogs", max_tokens_per_doc=4096) == short


def test_llama_servers_objects_are_embedded_as_their_text(http):
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "cat"}]
    body = {"model": "embedder", "input": ["a cat", {"content": parts}, {"prompt_string": "a cat"}]}
    plain, *others = (item["embedding"] for item in http.post("/v1/embeddings", json=body).json()["data"])
    assert others == [pytest.approx(plain, abs=1e-4)] * 2
