"""A reply's text in, its thoughts, answer and calls out, the same however it is cut."""

import pytest

from corral import InvalidRequestError
from corral.chat.reasoning import find_reasoning_format
from tests.chat.replies import atoms, babble, cut, parser, read, summary

THINK, HARMONY = find_reasoning_format("<think>"), find_reasoning_format("<|channel|>analysis<|message|>")
TOOLS = [{"name": "get", "parameters": {"properties": {"a": {"type": "integer"}}}}]
JSON, XML = (
    '{"name": "get", "arguments": {"a": 1}}',
    "<function=get>\n<parameter=a>\n1\n</parameter>\n</function>",
)
CALLS = [("get", {"a": 1})]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("form", "opening", "text", "expected"),
    [
        ("hermes", "", " Hi <b> {x}\n", ("", " Hi <b> {x}\n", [])),
        ("hermes", "", "<think>\nHm.\n</think>\n\nHi", ("Hm.", "Hi", [])),
        ("hermes", "<think>\n", "Hm.</think>Hi", ("Hm.", "Hi", [])),
        ("hermes", "", "<think>Cut </thi", ("Cut </thi", "", [])),
        ("hermes", "", "Write <think> in HTML", ("", "Write <think> in HTML", [])),
        (
            "hermes",
            "",
            f"<think>Hm.</think>\n\nWait.\n<tool_call>\n{JSON}\n</tool_call>",
            ("Hm.", "Wait.", CALLS),
        ),
        ("hermes", "", '<tool_call>{"name":"get","arguments":{"a":1}}</tool_call>', ("", "", CALLS)),
        # Without the opening tag, or inside the thinking.
        ("hermes", "", f"Wait.\n{JSON}\n</tool_call>", ("", "Wait.", CALLS)),
        ("qwen-xml", "", f"Wait.\n{XML}\n</tool_call>", ("", "Wait.", CALLS)),
        ("hermes", "", f"<think>Hm.\n<tool_call>\n{JSON}\n</tool_call>", ("Hm.", "", CALLS)),
        ("qwen-xml", "<think>", f"Hm.<tool_call>\n{XML}\n</tool_call>", ("Hm.", "", CALLS)),
        # Not calls.
        (
            "hermes",
            "",
            'A {"name": "getter"} {"name": "get"}',
            ("", 'A {"name": "getter"} {"name": "get"}', []),
        ),
        (
            "hermes",
            "",
            f"<think>Use <tool_call> with {JSON}</think>No",
            (f"Use <tool_call> with {JSON}", "No", []),
        ),
        ("qwen-xml", "", "See `<function=get>`.", ("", "See `<function=get>`.", [])),
        (
            "gemma",
            "",
            "Hi<channel|><|channel>thought\nHm.<channel|>, recall:get{",
            ("Hm.", "Hi, recall:get{", []),
        ),
        (
            "gpt-oss",
            "",
            f"<|channel|>commentary to=assistant{ANALYSIS}<|channel|>final<|message|>Hi",
            ("Hm.", "Hi", []),
        ),
        ("gpt-oss", "", ' to=functions.get<|channel|>analysis<|message|>{"a":1}', ("", "", CALLS)),
        ("llama-3", "", '{"name": "Ann"}', ("", '{"name": "Ann"}', [])),
        ("llama-3", "", '{"type": "function", "name": "get", "parameters": {"a": 1}}', ("", "", CALLS)),
        ("gpt-oss", "", f"{ANALYSIS}<|channel|>final<|message|>Hi", ("Hm.", "Hi", [])),
        (
            "gpt-oss",
            "",
            f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"a":1}',
            ("Hm.", "Wait.", CALLS),
        ),
    ],
)
def test_every_way_of_cutting_agrees(spelling_vocab, form, opening, text, expected):
    thinking, smallest = (
        {"gpt-oss": HARMONY, "gemma": find_reasoning_format("<channel|>")}.get(form, THINK),
        atoms(text, spelling_vocab),
    )
    for places in [range(len(smallest)), *([place] for place in range(len(smallest)))]:
        reader = parser(spelling_vocab, form, TOOLS, thinking=thinking, opening=opening)
        assert read(reader, cut(smallest, places), checked=len(places) > 1) == expected


@pytest.mark.parametrize("thinking", [THINK, HARMONY])
@pytest.mark.parametrize("opened", [True, False])
def test_a_budget_ends_the_thinking_and_the_constraint_holds_after_it(control_vocab, thinking, opened):
    for seed in range(4):
        reader = parser(
            control_vocab,
            "hermes",
            thinking=thinking,
            opening=thinking.opening * opened,
            budget_tokens=5,
            options={"choices": ["yes", "no"]},
        )
        reasoning, text, _ = babble(reader, control_vocab, seed)
        assert text in ("yes", "no")
        assert bool(reasoning) >= opened
        assert reader.reasoning_tokens <= 5 + len(thinking.closing)


def test_gpt_oss_may_think_before_a_required_call_though_its_prompt_ends_as_thinking_does(spelling_vocab):
    reader = parser(
        spelling_vocab, "gpt-oss", TOOLS, thinking=HARMONY, opening=HARMONY.closing, tool_choice="get"
    )
    text = f'{ANALYSIS} to=functions.get<|message|>{{"a": 1}}'
    assert read(reader, text, checked=True) == ("Hm.", "", CALLS)


@pytest.mark.parametrize("form", ["hermes", "llama-3"])
def test_with_a_schema_and_tools_a_reply_is_one_or_the_other(control_vocab, form):
    schema = {"const": {"say": "hi"}}
    replies = [
        babble(parser(control_vocab, form, TOOLS, options={"json_schema": schema}), control_vocab, seed)
        for seed in range(48)
    ]
    assert {(text, bool(calls)) for _, text, calls in replies} == {('{"say": "hi"}', False), ("", True)}


@pytest.mark.parametrize(
    ("prefill", "more", "expected"),
    [
        ("Well, ", "yes", ("", "yes", [])),
        ("{", '"a": 1}', ("", '"a": 1}', [])),
        ("<think>So", " then</think>Hi", (" then", "Hi", [])),
        ('<tool_call>\n{"name": "get"', ', "arguments": {"a": 1}}\n</tool_call>', ("", "", CALLS)),
    ],
)
def test_a_prefill_is_read_but_not_repeated(spelling_vocab, prefill, more, expected):
    assert read(parser(spelling_vocab, "hermes", TOOLS, thinking=THINK, prefill=prefill), more) == expected


def test_a_prefill_counts_towards_the_constraint(spelling_vocab):
    options = {"choices": ["yes", "no"]}
    assert (
        babble(parser(spelling_vocab, "hermes", prefill="y", options=options), spelling_vocab, 0)[1] == "es"
    )
    with pytest.raises(InvalidRequestError, match="prefilled reply contradicts"):
        parser(spelling_vocab, "hermes", prefill="maybe", options=options)


@pytest.mark.parametrize("form", ["hermes", "qwen-xml", "gemma"])
def test_little_is_held_back_however_long_the_reply(spelling_vocab, form):
    """What is held is all that is scanned again, so parsing is linear."""
    tools = [{"name": "write", "parameters": {"properties": {"text": {"type": "string"}}}}]
    reader, filler = parser(spelling_vocab, form, tools, thinking=THINK), '<t {"name": call: </p \\' * 100
    call = reader._expected.calls.form.write([("write", {"text": filler})])
    parts = []
    for character in f"<think>{filler}</think>{filler}\n{call}":
        parts += reader.push(character)
        assert len(reader._text.unread) < 40
    assert summary(parts) == (filler, filler, [("write", {"text": filler})])
