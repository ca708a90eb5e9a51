"""Whatever a model picks within the masks, a call obeys its tool's schema."""

import jsonschema
import pytest

from corral.chat.reasoning import find_reasoning_format
from corral.chat.tools.formats import FORMATS
from tests.chat.replies import atoms, babble, cut, parser, read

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


@pytest.fixture(params=["spelling_vocab", "control_vocab"])
def vocab(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("form", FORMATS)
def test_every_call_obeys_its_schema(vocab, form):
    names = set()
    for seed, choice in enumerate([*SCHEMAS, *["required"] * 4]):
        _, text, calls = babble(parser(vocab, form, TOOLS, tool_choice=choice), vocab, seed)
        assert calls and not text
        for name, arguments in calls:
            assert choice in (name, "required")
            jsonschema.validate(arguments, SCHEMAS[name])
            names.add(name)
    assert names == SCHEMAS.keys()


@pytest.mark.parametrize("form", FORMATS)
def test_a_format_reads_what_it_writes(vocab, form):
    code = ' def f():\n\treturn "<b>" \\ {x} ]\n'
    calls = [
        ("get_more", {"flag": True, "text": code, "maybe": None, "count": 3, "unit": "c"}),
        ("get", {}),
        ("mcp__x.nested-é", {"edits": [{"old": '"}]'}, {"n": 1, "old": ""}]}),
        ("get_more", {"count": 1, "text": "12", "maybe": "nul", "unit": 3}),
    ][: 1 if FORMATS[form].between is None else None]
    text = "One moment.\n\n" + FORMATS[form].write(calls)
    smallest = atoms(text, vocab)
    for size in (1, 2, 3, 7, len(text)):
        pieces = cut(smallest, range(size, len(smallest), size))
        assert read(parser(vocab, form, TOOLS), pieces, checked=size == 1) == ("", "One moment.", calls)


@pytest.mark.parametrize("form", ["hermes", "deepseek-v3.1", "mistral-nemo"])
def test_without_parallel_calls_one_ends_the_reply(vocab, form):
    reader = parser(vocab, form, TOOLS, tool_choice="get", parallel_tool_calls=False)
    assert babble(reader, vocab, 0)[2] == [("get", {})]
    assert reader.constraint.complete


@pytest.mark.parametrize("form", ["hermes", "qwen-xml", "gemma"])
def test_arguments_stream_as_they_are_made(spelling_vocab, form):
    start = FORMATS[form].write([("get_more", {"text": "a long text§"})]).partition("§")[0]
    parts = parser(spelling_vocab, form, TOOLS).push(start)
    assert "".join(part.arguments for part in parts).endswith('"a long text')


@pytest.mark.parametrize("form", ["hermes", "qwen-xml", "gemma"])
@pytest.mark.parametrize(
    ("odd", "loosened"),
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
def test_no_legal_schema_is_refused_and_a_loosened_one_is_named(spelling_vocab, form, odd, loosened):
    schema = {"properties": {"kind": {"const": "k"}, "odd": odd}, "required": ["kind", "odd"]}
    reader = parser(spelling_vocab, form, [{"name": "f", "parameters": schema}], tool_choice="f")
    ((_, arguments), *_) = babble(reader, spelling_vocab, 1)[2]
    assert arguments.keys() == {"kind", "odd"}
    assert ("enforced only in part" in (reader.warning or "")) == loosened
    if not loosened:
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("form", ["hermes", "qwen-xml", "glm", "gemma"])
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
def test_a_value_comes_back_as_it_was_meant(real_vocab, form, schema, value):
    vocab, calls = real_vocab("qwen2"), [("f", {"a": value})]
    reader = parser(vocab, form, [{"name": "f", "parameters": {"properties": {"a": schema}}}])
    pieces = [vocab.piece(token).decode() for token in vocab.encode(FORMATS[form].write(calls))]
    assert read(reader, pieces, checked=True, vocab=vocab)[2] == calls


def test_half_a_surrogate_pair_stays_an_escape(spelling_vocab):
    reader = parser(spelling_vocab, "qwen-xml", [{"name": "f", "parameters": {"properties": {"a": {}}}}])
    parts = reader.push(FORMATS["qwen-xml"].write([("f", {"a": r'["\ud83d"]'})]))
    assert "".join(part.arguments for part in parts).isascii()


def test_only_what_cannot_be_enforced_is_left_out(spelling_vocab):
    schema = {
        "properties": {"a": {"type": "string", "pattern": "^(?!x)"}, "n": {"type": "integer", "maximum": 5}}
    }
    reader = parser(spelling_vocab, "hermes", [{"name": "f", "parameters": schema}])
    with pytest.raises(AssertionError, match="'9' is forbidden"):
        read(reader, FORMATS["hermes"].write([("f", {"n": 9})]), checked=True)
    assert reader.warning == "The schema of f was enforced only in part, without pattern."


def test_a_call_streams_though_its_name_starts_another(spelling_vocab):
    assert parser(spelling_vocab, "glm", TOOLS[:2], tool_choice="required").push("<tool_call>get</tool_call>")
    tools = [{"name": name, "parameters": SCHEMAS["get_more"]} for name in ("Task", "TaskOutput")]
    assert parser(spelling_vocab, "glm", tools, tool_choice="required").push("<tool_call>Task<arg_key>")


def test_a_tool_may_have_more_keys_than_a_rule_has_bits(spelling_vocab):
    schema = {"properties": {f"k{i}": {"type": "integer"} for i in range(70)}, "required": ["k69"]}
    calls = [("f", {"k68": 1, "k69": 2, "k0": 3})]
    reader = parser(spelling_vocab, "qwen-xml", [{"name": "f", "parameters": schema}])
    assert read(reader, FORMATS["qwen-xml"].write(calls), checked=True)[2] == calls


@pytest.mark.parametrize(("name", "form"), [("qwen2", "hermes"), ("gemma-4", "gemma")])
def test_a_real_vocabulary_may_write_a_call_in_its_own_tokens(real_vocab, name, form):
    vocab, calls = (
        real_vocab(name),
        [("get_more", {"text": 'if (a) {\n  b[0] = "é";\n}', "count": 2}), ("get", {})],
    )
    reader, text = (
        parser(vocab, form, TOOLS, thinking=find_reasoning_format("<think>")),
        FORMATS[form].write(calls),
    )
    pieces = [vocab.piece(token).decode() for token in vocab.encode(text, parse_special=True)]
    assert read(reader, pieces, checked=True)[2] == calls
