"""Model names, unknown routes and bad requests in OpenAI's API."""

import json

import openai
import pytest

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def test_health_and_models(server, client):
    assert server.http.get("/health").json() == {"status": "ok"}
    names = [model.id for model in client.models.list()]
    assert (names[0], set(names)) == (
        "dense",
        {"dense", "smol", "embedder", "reranker", "scripted", "careless"},
    )
    assert client.models.retrieve("smol").id == client.models.retrieve("smol:latest").id == "smol"
    assert "/v1/chat/completions" in server.http.get("/openapi.json").json()["paths"]


def test_a_name_from_the_network_is_never_a_path_or_a_download(client, tiny_models):
    for name in (str(tiny_models["hybrid"]), "HuggingFaceTB/SmolLM2-135M-Instruct", "dnese"):
        with pytest.raises(openai.NotFoundError) as refusal:
            client.chat.completions.create(model=name, **HELLO)
        assert refusal.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("chat/completions", "{", "not valid JSON"),
        ("chat/completions", "[]", "must be a JSON object"),
        ("chat/completions", "", "must be a JSON object"),
        ("chat/completions", {}, "messages: Field required"),
        ("chat/completions", HELLO | {"temperature": "hot"}, "temperature"),
        ("chat/completions", HELLO | {"temperature": float("inf")}, "temperature"),
        ("chat/completions", HELLO | {"n": 0}, "n: "),
        ("chat/completions", HELLO | {"logit_bias": {"99999": 1}}, "99999 is not a token"),
        ("chat/completions", HELLO | {"grammar": "root ::= (", "stream": True}, "not valid GBNF"),
        ("chat/completions", HELLO | {"tools": [{"type": "function"}]}, "tools.0.name"),
        ("chat/completions", HELLO | {"tools": [{"type": "custom"}]}, "'custom' is not supported"),
        ("chat/completions", HELLO | {"tool_choice": "required"}, "there are no tools"),
        ("chat/completions", HELLO | {"function_call": {"name": "f"}}, "'f', which is not among"),
        ("chat/completions", HELLO | {"reasoning": {"effort": "much"}}, "reasoning.effort"),
        ("chat/completions", HELLO | {"keep_alive": "soon"}, "keep_alive"),
        ("chat/completions", HELLO | {"audio": {"voice": "a"}}, "audio is not supported"),
        ("chat/completions", {"messages": [{"role": "user", "content": [IMAGE]}]}, "image"),
        ("chat/completions", {"messages": [{"role": "user"}]}, "messages[0].content"),
        ("chat/completions", HELLO | {"model": "embedder"}, "only embeds"),
        ("completions", {"prompt": []}, "prompt must be"),
        ("completions", {"prompt": "a", "suffix": "b"}, "no tokens for filling in the middle"),
        ("completions", {"prompt": "a", "best_of": 3}, "best_of is not supported"),
        ("embeddings", {"model": "embedder", "input": []}, "empty list"),
        ("embeddings", {"model": "embedder", "input": [None]}, "input must be text"),
        ("rerank", {"model": "reranker", "query": "a"}, "documents"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(server, route, body, cause):
    response = server.http.post(f"/v1/{route}", content=body if isinstance(body, str) else json.dumps(body))
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_unknown_fields_are_ignored_and_unknown_routes_explained(server):
    assert (
        server.http.post("/v1/chat/completions", json=HELLO | {"flavour": 1, "seed": 10**30}).status_code
        == 200
    )
    assert "no such route" in server.http.get("/v1/nothing").json()["error"]["message"]


def test_curls_default_content_type_works_but_a_web_pages_form_does_not(server):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    statuses = [
        server.http.post(
            "/v1/chat/completions", content=json.dumps(HELLO), headers=headers | origin
        ).status_code
        for origin in ({}, {"Origin": "https://example.com"})
    ]
    assert statuses == [200, 403]
