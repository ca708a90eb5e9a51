"""Whatever a model samples within the masks, a tool call obeys its tool's schema."""

import re

import jsonschema
import pytest

from corral.chat.reasoning import find_reasoning_format
from corral.chat.tools.formats import FORMATS
from tests.chat.replies import make_parser, parse, random_reply, smallest_pieces, split_at

SHORT = {"type": "string", "maxLength": 6}
SCHEMAS = {
    "get": {},
    "get_more": {
        "type": "object",
        "properties": {
            "text": {"type": "string"},
            "unit": {"enum": ["c", "f", 3, None]},
            "count": {"type": "integer", "minimum": 1, "maximum": 9},
            "code": {"type": "string", "pattern": r"^[A-C]\d$"},
            "flag": {"type": "boolean"},
            "maybe": {"anyOf": [SHORT, {"type": "null"}]},
        },
        "required": ["count", "text"],
        "additionalProperties": False,
    },
    "mcp__x.nested-é": {
        "$defs": {
            "Edit": {"type": "object", "properties": {"old": SHORT, "n": {"const": 1}}, "required": ["old"]}
        },
        "properties": {
            "edits": {"type": "array", "items": {"$ref": "#/$defs/Edit"}, "minItems": 1, "maxItems": 2},
            "same": {"$ref": "#/properties/edits"},
        },
        "required": ["edits"],
    },
    "either": {
        "type": "object",
        "properties": {"a": SHORT, "b": {"type": ["boolean", "null"]}},
        "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
    },
}
TOOLS = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]


@pytest.fixture(params=["plain_tag_vocab", "control_tag_vocab"])
def vocab(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("tool_format", FORMATS)
def test_every_call_obeys_its_schema(vocab, tool_format):
    names = set()
    for seed, choice in enumerate([*SCHEMAS, *["required"] * 4]):
        _, text, calls = random_reply(make_parser(vocab, tool_format, TOOLS, tool_choice=choice), vocab, seed)
        assert calls and not text
        for name, arguments in calls:
            assert choice in (name, "required")
            jsonschema.validate(arguments, SCHEMAS[name])
            names.add(name)
    assert names == SCHEMAS.keys()


@pytest.mark.parametrize("tool_format", FORMATS)
def test_a_format_reads_what_it_writes(vocab, tool_format):
    code = ' def f():\n\treturn "<b>" \\ {x} ]\n'
    calls = [
        ("get_more", {"flag": True, "text": code, "maybe": None, "count": 3, "unit": "c"}),
        ("get", {}),
        ("mcp__x.nested-é", {"edits": [{"old": '"}]'}, {"n": 1, "old": ""}]}),
        ("get_more", {"count": 1, "text": "12", "maybe": "nul", "unit": 3}),
    ][: 1 if FORMATS[tool_format].separator is None else None]
    text = "One moment.\n\n" + FORMATS[tool_format].write(calls)
    smallest = smallest_pieces(text, vocab)
    for size in (1, 2, 3, 7, len(text)):
        pieces = split_at(smallest, range(size, len(smallest), size))
        assert parse(make_parser(vocab, tool_format, TOOLS), pieces, checked=size == 1) == (
            "",
            "One moment.",
            calls,
        )


@pytest.mark.parametrize("tool_format", ["hermes", "deepseek-v3.1", "mistral-nemo"])
def test_without_parallel_calls_one_ends_the_reply(vocab, tool_format):
    parser = make_parser(vocab, tool_format, TOOLS, tool_choice="get", parallel_tool_calls=False)
    assert random_reply(parser, vocab, 0)[2] == [("get", {})]
    assert parser.constraint.complete


@pytest.mark.parametrize("tool_format", ["hermes", "qwen-xml", "gemma"])
def test_arguments_stream_as_they_are_made(plain_tag_vocab, tool_format):
    start = FORMATS[tool_format].write([("get_more", {"text": "a long text§"})]).partition("§")[0]
    parts = make_parser(plain_tag_vocab, tool_format, TOOLS).push(start)
    assert "".join(part.arguments for part in parts).endswith('"a long text')


@pytest.mark.parametrize("tool_format", ["hermes", "qwen-xml", "gemma"])
@pytest.mark.parametrize(
    ("unusual", "relaxed"),
    [
        (
            {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}},
            False,
        ),
        ({"type": "array", "items": {"$ref": "#"}, "maxItems": 0}, False),
        ({"allOf": [SHORT, {"minLength": 2}]}, False),
        ({"type": "string", "pattern": "^(?!x)", "maxLength": 3}, True),
        ({"type": "array", "uniqueItems": True, "items": {"type": "boolean"}}, True),
        ({"type": "boolean", "not": {"const": True}}, True),
        ({"type": "boolean", "$ref": "https://example.com/elsewhere"}, True),
        ({"type": "boolean", "enum": []}, True),
    ],
)
def test_no_legal_schema_is_refused_and_a_relaxed_one_is_named(
    plain_tag_vocab, tool_format, unusual, relaxed
):
    schema = {"properties": {"kind": {"const": "k"}, "odd": unusual}, "required": ["kind", "odd"]}
    parser = make_parser(plain_tag_vocab, tool_format, [{"name": "f", "parameters": schema}], tool_choice="f")
    ((_, arguments), *_) = random_reply(parser, plain_tag_vocab, 1)[2]
    assert arguments.keys() == {"kind", "odd"}
    assert ("enforced only in part" in (parser.warning or "")) == relaxed
    if not relaxed:
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("tool_format", ["hermes", "qwen-xml", "glm", "gemma"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}, "[1]"),
        ({"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}, ["1"]),
        ({"enum": ["1", "2", 3]}, "1"),
        ({"enum": [f"value{i}" for i in range(3000)]}, "value2999"),
        ({"type": "string", "maxLength": 2000}, "a long text " * 20),
        ({"type": "object"}, {"src/a.py": 1, "accept:lang": "x"}),
        (
            {"properties": {"a:b": {"const": 1}, "c": {"const": 2}}, "additionalProperties": True},
            {"c": 2, "d": 3, "a:b": 1},
        ),
    ],
)
def test_a_value_comes_back_as_it_was_meant(real_vocab, tool_format, schema, value):
    vocab, calls = real_vocab("qwen2"), [("f", {"a": value})]
    parser = make_parser(vocab, tool_format, [{"name": "f", "parameters": {"properties": {"a": schema}}}])
    pieces = [vocab.piece(token).decode() for token in vocab.encode(FORMATS[tool_format].write(calls))]
    assert parse(parser, pieces, checked=True, vocab=vocab)[2] == calls


def test_half_a_surrogate_pair_stays_an_escape(plain_tag_vocab):
    parser = make_parser(
        plain_tag_vocab, "qwen-xml", [{"name": "f", "parameters": {"properties": {"a": {}}}}]
    )
    parts = parser.push(FORMATS["qwen-xml"].write([("f", {"a": r'["\ud83d"]'})]))
    assert "".join(part.arguments for part in parts).isascii()


def test_only_what_cannot_be_enforced_is_left_out(plain_tag_vocab):
    schema = {
        "properties": {"a": {"type": "string", "pattern": "^(?!x)"}, "n": {"type": "integer", "maximum": 5}}
    }
    parser = make_parser(plain_tag_vocab, "hermes", [{"name": "f", "parameters": schema}])
    with pytest.raises(AssertionError, match="'9' is forbidden"):
        parse(parser, FORMATS["hermes"].write([("f", {"n": 9})]), checked=True)
    assert parser.warning == "The schema of f was enforced only in part, without pattern."


@pytest.mark.parametrize("tool_format", ["hermes", "qwen-xml", "gemma"])
def test_each_call_that_breaks_its_schema_is_reported_also_beside_a_broken_argument(
    plain_tag_vocab, tool_format
):
    properties = {"odd": {"type": "text", "$ref": "#/missing"}, "set": {"type": "array", "uniqueItems": True}}
    tools = [{"name": name, "parameters": {"properties": properties}} for name in "fgh"]
    calls = [("f", {"set": [1, 1]}), ("g", {"set": [1, 2]}), ("h", {"set": [2, 2]})]
    parser = make_parser(plain_tag_vocab, tool_format, tools)
    assert parse(parser, FORMATS[tool_format].write(calls), checked=True)[2] == calls
    assert re.findall(r"arguments of (.) break its schema, at /set", parser.warning) == ["f", "h"]


def test_a_call_that_cannot_be_checked_says_so(plain_tag_vocab):
    slow = {"items": {"not": {"anyOf": [{"const": [n]} for n in range(1000)]}}}
    tools, calls = [{"name": "f", "parameters": {"properties": {"a": slow}}}], [("f", {"a": [0] * 300})]
    parser = make_parser(plain_tag_vocab, "hermes", tools)
    assert parse(parser, FORMATS["hermes"].write(calls))[2] == calls
    assert "A call of f could not be checked" in parser.warning


@pytest.mark.parametrize("tool_format", ["hermes", "qwen-xml", "gemma"])
@pytest.mark.parametrize(
    "broken",
    [
        {"$ref": "#/$defs/missing"},
        {"type": "text"},
        {"enum": [2**60]},
        {"type": "object", "properties": {"a": {"required": True}}},
        {"oneOf": [{"type": "integer"}, {"type": "number"}]},
    ],
    ids=str,
)
def test_a_broken_argument_costs_no_other(plain_tag_vocab, tool_format, broken):
    properties = {"odd": broken, "unit": {"$ref": "#/$defs/unit"}, "n": {"type": "integer", "maximum": 5}}
    tools = [{"name": "f", "parameters": {"properties": properties, "$defs": {"unit": {"enum": ["c"]}}}}]

    def call(**arguments):
        parser = make_parser(plain_tag_vocab, tool_format, tools)
        return parse(parser, FORMATS[tool_format].write([("f", arguments)]), checked=True)[2]

    assert call(unit="c", n=5) == [("f", {"unit": "c", "n": 5})]
    for wrong in ({"unit": "k"}, {"n": 9}):
        with pytest.raises(AssertionError, match="is forbidden"):
            call(**wrong)


@pytest.mark.parametrize("tool_format", ["hermes", "qwen-xml", "gemma"])
@pytest.mark.parametrize(
    "broken",
    [
        {"properties": {"odd": {"type": "integer", "minimum": 5, "maximum": 1}}},
        {"properties": {"odd": {"allOf": [{"type": "string"}, {"type": "integer"}]}}},
        {"required": "unit"},
        {"required": ["unit", 3]},
    ],
    ids=str,
)
def test_a_broken_part_costs_no_other_at_any_depth(plain_tag_vocab, tool_format, broken):
    def warning_of(schema, arguments):
        parser = make_parser(plain_tag_vocab, tool_format, [{"name": "f", "parameters": schema}])
        parse(parser, FORMATS[tool_format].write([("f", arguments)]), checked=True)
        return parser.warning

    sound = {"unit": {"enum": ["c"]}, "n": {"type": "integer", "maximum": 5}}
    inner = broken | {"type": "object", "properties": sound | broken.get("properties", {})}
    for schema, wrap in [
        ({"$ref": "#/$defs/a", "$defs": {"a": inner}}, dict),
        ({"allOf": [inner]}, dict),
        ({"properties": {"a": inner}}, lambda **value: {"a": value}),
    ]:
        assert "enforced only in part" in warning_of(schema, wrap(unit="c", n=5))
        for wrong in (wrap(unit="k"), wrap(n=9)):
            with pytest.raises(AssertionError, match="is forbidden"):
                warning_of(schema, wrong)


@pytest.mark.parametrize("tool_format", ["hermes", "qwen-xml", "gemma"])
def test_a_broken_keyword_costs_nothing_else_in_its_argument(plain_tag_vocab, tool_format):
    inner = {"unit": {"enum": ["c"]}, "odd": {"type": "text"}, "n": {"type": "float"}}
    schema = {"type": "OBJECT", "properties": {"a": {"type": "dict", "properties": inner}}}

    def call(**value):
        parser = make_parser(plain_tag_vocab, tool_format, [{"name": "f", "parameters": schema}])
        parse(parser, FORMATS[tool_format].write([("f", {"a": value})]), checked=True)
        return parser.warning

    assert call(unit="c", odd=1, n=0.5) == "The schema of f was enforced only in part, without type."
    for wrong in ({"unit": "k"}, {"n": "1"}):
        with pytest.raises(AssertionError, match="is forbidden"):
            call(**wrong)


def test_a_call_streams_though_its_name_starts_another(plain_tag_vocab):
    assert make_parser(plain_tag_vocab, "glm", TOOLS[:2], tool_choice="required").push(
        "<tool_call>get</tool_call>"
    )
    tools = [{"name": name, "parameters": SCHEMAS["get_more"]} for name in ("Task", "TaskOutput")]
    assert make_parser(plain_tag_vocab, "glm", tools, tool_choice="required").push("<tool_call>Task<arg_key>")


def test_a_tool_may_have_more_keys_than_a_rule_has_bits(plain_tag_vocab):
    schema = {"properties": {f"k{i}": {"type": "integer"} for i in range(70)}, "required": ["k69"]}
    calls = [("f", {"k68": 1, "k69": 2, "k0": 3})]
    parser = make_parser(plain_tag_vocab, "qwen-xml", [{"name": "f", "parameters": schema}])
    assert parse(parser, FORMATS["qwen-xml"].write(calls), checked=True)[2] == calls


@pytest.mark.parametrize(("name", "tool_format"), [("qwen2", "hermes"), ("gemma-4", "gemma")])
def test_a_real_vocabulary_may_write_a_call_in_its_own_tokens(real_vocab, name, tool_format):
    vocab, calls = (
        real_vocab(name),
        [("get_more", {"text": 'if (a) {\n  b[0] = "é";\n}', "count": 2}), ("get", {})],
    )
    parser, text = (
        make_parser(vocab, tool_format, TOOLS, reasoning=find_reasoning_format("<think>")),
        FORMATS[tool_format].write(calls),
    )
    pieces = [vocab.piece(token).decode() for token in vocab.encode(text, parse_special=True)]
    assert parse(parser, pieces, checked=True)[2] == calls
