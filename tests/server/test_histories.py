"""What a model cannot take in a history becomes a note and a warning, or is left out to make room."""

import json

import pytest

from tests import scripted
from tests.server.entrypoints import ROUTES, RefusedError, user
from tests.serving import serving

PICTURE = "data:image/png;base64,AAAA"
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read", "input": {}}]}
ANSWER = {"role": "assistant", "content": "Done."}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    model = scripted.write(tmp_path_factory.mktemp("histories") / "dense.gguf")
    with serving(model, "--context", 4096, "--threads", 1) as server:
        yield server.http


def prompt_of(http, path, **body):
    """Return the reply to a request that echoes its prompt, as text, and its warning."""
    reply = http.post(path, json=body | {"echo": True, "max_tokens": 1})
    assert reply.is_success, reply.text
    return reply.text, reply.json().get("warning", "")


def test_a_vendors_own_item_is_summarized_without_its_encrypted_data(http):
    search = {"type": "web_search_call", "id": "ws_1", "action": {"query": "tides", "blob": "Q" * 300}}
    prompt, warning = prompt_of(http, "/v1/responses", input=[*user("Hi"), search, *user("Go on")])
    assert ("[web_search_call: " in prompt, "tides" in prompt, "QQ" in prompt) == (True, True, False)
    assert "'web_search_call'" in warning


def test_a_stored_response_keeps_a_vendors_own_item(http):
    first = http.post(
        "/v1/responses", json={"input": [{"type": "compaction", "encrypted_content": "x"}]}
    ).json()
    assert (
        "[compaction]" in prompt_of(http, "/v1/responses", input="Go on", previous_response_id=first["id"])[0]
    )


def test_a_tool_result_may_point_to_a_deferred_tool(http):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "search", "arguments": {}}}]}
    result = {"role": "tool", "content": [{"type": "tool_reference", "name": "buy"}]}
    prompt, _ = prompt_of(http, "/v1/chat/completions", messages=[*user("Hi"), call, result])
    assert "The tool buy is available." in prompt


def test_a_compaction_replaces_the_messages_before_it(http):
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "We met."}]}
    prompt, _ = prompt_of(http, "/v1/messages", messages=[*user("Ancient"), summary, *user("Go on")])
    assert ("We met." in prompt, "Ancient" in prompt) == (True, False)


@pytest.mark.parametrize("after", [[ANSWER], []], ids=["answered", "refused"])
def test_a_pdf_is_a_note_once_it_is_old(http, after):
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [PDF]}]}
    for history in ([*user("Read"), CALL, result], [{"role": "user", "content": [PDF]}]):
        assert (
            "type 'PDF'" in http.post("/v1/messages", json={"messages": history}).json()["error"]["message"]
        )
        prompt, warning = prompt_of(http, "/v1/messages", messages=[*history, *after, *user("Go on")])
        assert ("An attachment (PDF) was here" in prompt, "'PDF'" in warning) == (True, True)


@pytest.mark.parametrize(
    ("entrypoint", "field", "message"),
    [
        ("openai chat", "messages", {"content": [{"type": "image_url", "image_url": {"url": PICTURE}}]}),
        ("responses", "input", {"content": [{"type": "input_image", "image_url": PICTURE}]}),
        (
            "anthropic",
            "messages",
            {"content": [{"type": "image", "source": {"type": "url", "url": PICTURE}}]},
        ),
        ("ollama chat", "messages", {"content": "Look", "images": ["AAAA"]}),
    ],
)
def test_a_text_model_gets_a_note_for_an_old_image_and_refuses_a_new_one(http, entrypoint, field, message):
    history, route = [{"role": "user", **message}], ROUTES[entrypoint]
    with pytest.raises(RefusedError, match="cannot see images"):
        route.post(http, "", fields={field: history})
    reply = route.post(http, "", fields={field: [*history, ANSWER, *user("Go on")]}, echo=True)
    assert ("An image was here" in reply.text, "'image'" in reply.json()["warning"]) == (True, True)


@pytest.mark.parametrize("entrypoint", ROUTES)
def test_half_a_surrogate_pair_becomes_a_replacement_character(http, entrypoint):
    route = ROUTES[entrypoint]
    path, body = route.request("Nice \ud83d", echo=True, max_tokens=1)
    assert "Nice \ufffd" in http.post(path, content=json.dumps(body)).text


def test_old_tool_rounds_go_and_the_question_stays(http):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "read", "arguments": {}}}]}
    rounds = [
        message for n in range(6) for message in (call, {"role": "tool", "content": f"page{n} " + "x" * 700})
    ]
    reply = ROUTES["ollama chat"].post(
        http, "", fields={"messages": [*user("The question"), *rounds]}, echo=True
    )
    assert [text in reply.text for text in ("The question", "page0", "page5")] == [True, False, True]
    assert "was cut" in reply.json()["warning"]
