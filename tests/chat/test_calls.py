"""Whatever a model picks within the masks, a call obeys its tool's schema."""

import jsonschema
import pytest

from corral.chat.calls.formats import FORMATS
from corral.chat.thinking import find_thinking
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
        ("mcp__x.nested-é", {"edits": [{"old": '"}]'}, {"old": "", "n": 1}]}),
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
    reader, text = parser(vocab, form, TOOLS, thinking=find_thinking("<think>")), FORMATS[form].write(calls)
    pieces = [vocab.piece(token).decode() for token in vocab.encode(text, parse_special=True)]
    assert read(reader, pieces, checked=True)[2] == calls
