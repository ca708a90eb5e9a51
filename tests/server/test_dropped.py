"""The `dropped` field, which says what truncation took from a prompt."""

import json

import pytest

TEXT = "".join(f"é{number}😀" for number in range(2000))
CHAT = [
    {"role": "system", "content": "Be brief."},
    *({"role": ("user", "assistant")[number % 2], "content": f"Message {number}"} for number in range(601)),
]


def first_choice(http, path, body):
    """Return a reply's choice, after checking that a stream reports the same, once and at its start."""
    body = {"model": "scripted", "max_tokens": 2, "echo": True} | body
    choice = http.post(path, json=body).json()["choices"][0]
    lines = http.post(path, json=body | {"stream": True}).text.splitlines()
    first, *rest = [json.loads(line[6:])["choices"][0].get("dropped") for line in lines if "choices" in line]
    assert first == choice.get("dropped")
    assert not any(rest)
    return choice


@pytest.mark.parametrize("options", [{}, {"n_keep": 11}, {"memory": "Once."}, {"smart_context": True}])
@pytest.mark.parametrize("text", [TEXT[:900], TEXT, f"{TEXT} " * 9], ids=["long", "longer", "far too long"])
def test_a_text_without_the_dropped_span_is_what_the_model_saw(http, text, options):
    choice = first_choice(http, "/v1/completions", {"prompt": text, "max_context_length": 256, **options})
    start, end = choice["dropped"]["characters"]
    assert (start > 0) == ("n_keep" in options)
    assert choice["text"].replace("\ufffd", "") == options.get("memory", "") + text[:start] + text[end:]


def test_a_conversation_without_the_dropped_messages_is_what_the_model_saw(http):
    cut = first_choice(http, "/v1/chat/completions", {"messages": CHAT, "truncate": True})
    kept = [CHAT[0], *CHAT[1 + cut["dropped"]["messages"] :]]
    whole = first_choice(http, "/v1/chat/completions", {"messages": kept, "truncate": True})
    assert "dropped" not in whole
    assert whole["message"] == cut["message"]
    assert kept[1]["content"] in cut["message"]["content"]
