"""A reply's text parses to the same reasoning, answer and tool calls, however it is chunked."""

import pytest

from corral import InvalidRequestError
from corral.chat.reasoning import find_reasoning_format
from tests.chat.replies import make_parser, parse, random_reply, smallest_pieces, split_at, summarize

THINK, HARMONY = find_reasoning_format("<think>"), find_reasoning_format("<|channel|>analysis<|message|>")
TOOLS = [{"name": "get", "parameters": {"properties": {"a": {"type": "integer"}}}}]
JSON, XML = (
    '{"name": "get", "arguments": {"a": 1}}',
    "<function=get>\n<parameter=a>\n1\n</parameter>\n</function>",
)
CALLS = [("get", {"a": 1})]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("tool_format", "prompt", "text", "expected"),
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
        # These calls lack the opening tag, or start inside the reasoning.
        ("hermes", "", f"Wait.\n{JSON}\n</tool_call>", ("", "Wait.", CALLS)),
        ("qwen-xml", "", f"Wait.\n{XML}\n</tool_call>", ("", "Wait.", CALLS)),
        ("hermes", "", f"<think>Hm.\n<tool_call>\n{JSON}\n</tool_call>", ("Hm.", "", CALLS)),
        ("qwen-xml", "<think>", f"Hm.<tool_call>\n{XML}\n</tool_call>", ("Hm.", "", CALLS)),
        # Some of these only look like calls.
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
def test_every_way_of_chunking_agrees(plain_tag_vocab, tool_format, prompt, text, expected):
    reasoning_format, smallest = (
        {"gpt-oss": HARMONY, "gemma": find_reasoning_format("<channel|>")}.get(tool_format, THINK),
        smallest_pieces(text, plain_tag_vocab),
    )
    for places in [range(len(smallest)), *([place] for place in range(len(smallest)))]:
        parser = make_parser(plain_tag_vocab, tool_format, TOOLS, reasoning=reasoning_format, prompt=prompt)
        assert parse(parser, split_at(smallest, places), checked=len(places) > 1) == expected


@pytest.mark.parametrize("reasoning_format", [THINK, HARMONY])
@pytest.mark.parametrize("opened", [True, False])
def test_a_budget_ends_the_reasoning_and_the_constraint_holds_after_it(
    control_tag_vocab, reasoning_format, opened
):
    for seed in range(4):
        parser = make_parser(
            control_tag_vocab,
            "hermes",
            reasoning=reasoning_format,
            prompt=reasoning_format.opening if opened else "",
            reasoning_budget=5,
            options={"choices": ["yes", "no"]},
        )
        reasoning, text, _ = random_reply(parser, control_tag_vocab, seed)
        assert text in ("yes", "no")
        assert bool(reasoning) >= opened
        assert parser.reasoning_tokens <= 5 + len(reasoning_format.closing)


def test_gpt_oss_may_reason_before_a_required_call_though_its_prompt_ends_as_reasoning_does(plain_tag_vocab):
    parser = make_parser(
        plain_tag_vocab, "gpt-oss", TOOLS, reasoning=HARMONY, prompt=HARMONY.closing, tool_choice="get"
    )
    text = f'{ANALYSIS} to=functions.get<|message|>{{"a": 1}}'
    assert parse(parser, text, checked=True) == ("Hm.", "", CALLS)


@pytest.mark.parametrize("tool_format", ["hermes", "llama-3"])
def test_with_a_schema_and_tools_a_reply_is_one_or_the_other(control_tag_vocab, tool_format):
    schema = {"const": {"say": "hi"}}
    replies = [
        random_reply(
            make_parser(control_tag_vocab, tool_format, TOOLS, options={"json_schema": schema}),
            control_tag_vocab,
            seed,
        )
        for seed in range(48)
    ]
    assert {(text, bool(calls)) for _, text, calls in replies} == {('{"say": "hi"}', False), ("", True)}


@pytest.mark.parametrize(
    ("reply_prefix", "more", "expected"),
    [
        ("Well, ", "yes", ("", "yes", [])),
        ("{", '"a": 1}', ("", '"a": 1}', [])),
        ("<think>So", " then</think>Hi", (" then", "Hi", [])),
        ('<tool_call>\n{"name": "get"', ', "arguments": {"a": 1}}\n</tool_call>', ("", "", CALLS)),
    ],
)
def test_a_reply_prefix_is_read_but_not_repeated(plain_tag_vocab, reply_prefix, more, expected):
    assert (
        parse(make_parser(plain_tag_vocab, "hermes", TOOLS, reasoning=THINK, reply_prefix=reply_prefix), more)
        == expected
    )


def test_a_reply_prefix_counts_towards_the_constraint(plain_tag_vocab):
    options = {"choices": ["yes", "no"]}
    assert (
        random_reply(
            make_parser(plain_tag_vocab, "hermes", reply_prefix="y", options=options), plain_tag_vocab, 0
        )[1]
        == "es"
    )
    with pytest.raises(InvalidRequestError, match="prefilled reply contradicts"):
        make_parser(plain_tag_vocab, "hermes", reply_prefix="maybe", options=options)


@pytest.mark.parametrize("tool_format", ["hermes", "qwen-xml", "gemma"])
def test_little_is_held_back_however_long_the_reply(plain_tag_vocab, tool_format):
    """Only held-back text is scanned again, so parsing takes linear time."""
    tools = [{"name": "write", "parameters": {"properties": {"text": {"type": "string"}}}}]
    parser, filler = (
        make_parser(plain_tag_vocab, tool_format, tools, reasoning=THINK),
        '<t {"name": call: </p \\' * 100,
    )
    call = parser._spec.tool_calls.format.write([("write", {"text": filler})])
    parts = []
    for character in f"<think>{filler}</think>{filler}\n{call}":
        parts += parser.push(character)
        assert len(parser._cursor.unread) < 40
    assert summarize(parts) == (filler, filler, [("write", {"text": filler})])
