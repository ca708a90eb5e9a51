"""Structured output: what grammars, schemas and patterns accept, and the tokens that they force."""

import json
import re
from unittest.mock import Mock

import pytest

from corral import ExtractionError, InvalidRequestError, Options
from corral.engine.output.parser import plain_parsers
from corral.engine.structured_output import validation
from corral.engine.structured_output.constraint import Constraint
from corral.engine.structured_output.gbnf import to_lark
from corral.engine.structured_output.grammars import check_of
from tests import tiny
from tests.engine.traffic import text


def accepts(vocab, reply, **options):
    constraint = Constraint.compile(Options(**options), vocab, tenant="")
    for token in [*vocab.encode(reply.replace(" ", "▁")), tiny.IM_END]:
        if not constraint.allowed_bits()[token // 8] >> token % 8 & 1:
            return False
        constraint.accept(token)
    return True


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= "yes" | "no"', ["yes", "no"], ["", "ye", "yesno"]),
        ('root ::= [a-z]+ "s"', ["cats", "ss"], ["s", "cat"]),
        (r'root ::= "\u00e9\x41\U0001F9A9\n\"\\\[\]"', ['éA🦩\n"\\[]'], ["é"]),
        (r'root ::= [^"\\\x00-\x1F]{2,3}', ["é/", "abc"], ["a", 'a"', "a\n", "abcd"]),
        (r"root ::= [-+&&~/[\]^]+ [a-]", ["-+&~/[]^a", "+-"], [",a"]),
        (r'root ::= [a\-z]{2} "\-"', ["a--", "za-"], ["ab-"]),
        (
            'root ::= (\n  "a" # first\n  | "é"\n){ 1 , 2 }? "b"+* |\n  "c" |',
            ["", "aébb", "c"],
            ["aaa", "cb"],
        ),
        ("root ::= . . ", ["a\n"], ["a"]),
        ('root ::= "(" root ")" | ""', ["", "(())"], ["(()"]),
        (
            '# note\nroot ::= start Start a-b a_b\nstart ::= "1"\nStart ::= "2"\na-b ::= "3"\na_b ::= "4"',
            ["1234"],
            ["1134"],
        ),
        ('root ::= "a"? "b"* "c"{2} "d"{1,} "e"{0}', ["ccd", "abbccdd"], ["cd", "ccde"]),
        (
            'root ::= (term "\\n")+\nterm ::= atom | "(" ws term ")" ws\natom ::= word | "#" word | "0" ws\n'
            "word ::= [a-z]+ ws\nws ::= [ \\n]*",
            ["ab\n", "( #a ) \n\n0\n"],
            ["ab", "a b\n", "# a\n"],
        ),
        (
            'root ::= list nl\nlist ::= "[" list? "]" ws\nnl ::= "\\n"\nws ::= | " " | "\\n"',
            ["[]\n", "[[] ]\n\n"],
            ["[]"],
        ),
        ('root ::= "(" root ")" | word "s"\nword ::= [a-z]+', ["cats", "((ss))"], ["s", "(cat)"]),
        ('root ::= "(" root ")" | [a-z]+ "ing"', ["(inking)"], ["ink"]),
        ('root ::= e "s"\ne ::= "(" e ")" | word\nword ::= [a-z]+', ["cats", "(cats)s"], ["cat", "(cats)"]),
        ('root ::= "(" root ")" | pet "s"\npet ::= "cat" | "cats"', ["cats", "(catss)"], ["cat"]),
        (
            'root ::= think list\nthink ::= "<t>" .* "</t>"\nlist ::= "[" list? "]"',
            ["<t></t>[]", "<t>a </b> [</t>[[]]"],
            ["<t>a[]", "<t></t>[[]"],
        ),
        ('root ::= item ("," item)*\r\nitem ::= [0-9]+ | "[" root "]"\r\n', ["1,[22,3]"], ["1,", "[]"]),
    ],
)
def test_gbnf(vocab, grammar, good, bad):
    assert [one for one in good + bad if accepts(vocab, one, grammar=grammar)] == good


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("root ::= (", r"has no '\)'"),
        ('start ::= "a"', "no rule 'root'"),
        ("root ::= other", "no rule 'other'"),
        ('root ::= "a', "line 1 cannot be read"),
        ("root ::= <nothing>", "not one token"),
        ("root ::= <[999999]>", "cannot be enforced"),
        (r'root ::= "\q"', "not an escape"),
        ("root ::= root", "no text can satisfy it"),
        (r'root ::= "\UFFFFFFFF"', "not valid GBNF"),
        (r'root ::= "\ud800"', "not valid GBNF"),
        ("".join(f'r{i} ::= "a"\n' for i in range(10_001)), "at most 10000"),
        ("root ::= [z-a]", "cannot be enforced"),
        ("root ::= " + "(" * 5000, "not valid GBNF"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused_with_its_cause(vocab, grammar, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Constraint.compile(Options(grammar=grammar), vocab, tenant="")


@pytest.mark.parametrize(
    "rules",
    [
        'item ::= text | "&amp;" | "(" root ")"\ntext ::= [^()]+',
        'item ::= "(" comment root? ")"\ncomment ::= "/*" ([^*] | "*" [^/])* "*/"',
        'item ::= text "\\n" | "(" root ")"\ntext ::= "\\"" [^"]* "\\"" ws\nws ::= [ \\n]*',
    ],
)
def test_free_text_that_swallows_nothing_stays_in_a_terminal(vocab, rules):
    """In the parser, it would take a hundred times as long for each token."""
    lark = to_lark("root ::= item root | item\n" + rules, vocab)
    assert {line[0].isupper() for line in lark.splitlines() if "[^" in line} == {True}


def test_gbnf_names_tokens_by_id_or_by_text(vocab):
    a, red = tiny.TOKENS.index("a"), tiny.TOKENS.index("red")

    def allowed(grammar):
        bits = Constraint.compile(Options(grammar=grammar), vocab, tenant="").allowed_bits()
        return {token for token in range(vocab.size) if bits[token // 8] >> token % 8 & 1}

    assert allowed(f'root ::= <[{red}]> "!"') == {red}
    assert allowed(f"root ::= word+\nword ::= <[{a}-{a + 2},{red}]>") == {a, a + 1, a + 2, red}
    assert allowed('root ::= <|im_start|> "!"') == {tiny.TOKENS.index("<|im_start|>")}
    assert allowed(f'root ::= !<[{red}]> "!"') & {a, red} == {a}
    assert accepts(vocab, "abred!", grammar=f'root ::= !<[{red}]>* <[{red}]> "!"')


UUID4 = "0b9f3c1e-2d7a-4c55-9e10-6f1a2b3c4d5e"
TAGGED = {
    "discriminator": {"propertyName": "k"},
    "oneOf": [{"type": "object", "properties": {"k": {"const": tag}}} for tag in "ab"],
}
PERSON = {"type": "object", "properties": {"b": {"type": "integer"}}, "required": ["b"]}
KEYS = {"anyOf": [{"const": "a"}, {"const": "bb"}]}
TREE = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "child": {"$ref": "#", "properties": {"age": {"type": "integer"}}},
    },
    "required": ["name"],
}
GENERIC = {
    "properties": {
        key: {"$id": key, "$ref": "list", "$defs": {"item": {"$dynamicAnchor": "item", "type": kind}}}
        for key, kind in [("a", "integer"), ("b", "boolean")]
    },
    "$defs": {
        "list": {
            "$id": "list",
            "items": {"$dynamicRef": "#item"},
            "$defs": {"any": {"$dynamicAnchor": "item"}},
        }
    },
}


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({"regex": r"\d{2}/[a-c]+"}, ["12/ab"], ["1/a", "12/abd", "١٢/a"]),
        ({"regex": r"^a|b\/$"}, ["a", "b/"], ["ab"]),
        ({"choices": ["a", "a b", 'é"\n', ""]}, ["a", "a b", 'é"\n', ""], ["b", "a "]),
        ({"json_schema": {"type": "object"}}, ["{}", '{"a": [1, null]}'], ["[]", "{a}"]),
        ({"json_schema": {"type": "array"}}, ["[1,2]", "[\n  1, 2\n]"], ["[\n\n\n\n1]"]),
        ({"choices": ["a\0b\x7f", "<|marker|>"]}, ["a\0b\x7f", "<|marker|>"], ["a"]),
        ({"json_schema": {"type": "integer", "minimum": -(2**63), "maximum": 2**63}}, ["-5"], ["1.5"]),
        (
            {"json_schema": {"type": "string", "format": "uuid4"}},
            [f'"{UUID4}"'],
            [f'"{UUID4.replace("-4", "-1")}"'],
        ),
        (
            {"json_schema": {"type": "array", "uniqueItems": False, "items": {"format": "path"}}},
            ['["a","a"]'],
            ["1"],
        ),
        ({"json_schema": PERSON | {"x-guidance": {"whitespace_pattern": "z"}}}, ['{"b": 1}'], ['{z"b": 1}']),
        ({"json_schema": TAGGED}, ['{"k": "a"}', '{"k": "b"}'], ["{}", '{"k": "a", "x": 1}']),
        ({"choices": [f"item {n}" for n in range(2000)]}, ["item 1", "item 1999"], ["item 2000"]),
        ({"json_schema": {"anyOf": [{"not": {}}, {"type": "boolean"}]}}, ["true"], ["null"]),
        (
            {"json_schema": {"type": "string", "format": "date"}},
            ['"2024-02-29"', '"2000-02-29"', '"2023-12-31"'],
            ['"2023-02-29"', '"1900-02-29"', '"2023-04-31"', '"0000-01-01"'],
        ),
        ({"json_schema": {"format": "date-time"}}, ['"2024-02-29T23:59:59Z"'], ['"2023-02-29T00:00:00Z"']),
        (
            {"json_schema": {"format": "url"}},
            ['"https://example.com/a?b=c#d"'],
            ['"example"', '"http://a b"'],
        ),
        (
            {"json_schema": {"format": "date-time", "pattern": "^2024"}},
            ['"2024-01-01T00:00:00Z"'],
            ['"2024 or so"', '"2023-01-01T00:00:00Z"'],
        ),
        ({"json_schema": {"format": "time", "pattern": r"^\d\d:\d\d$"}}, ['"12:30"'], ['"12:30:00Z"']),
        ({"json_schema": {"format": "url", "pattern": "^ftp://"}}, ['"ftp://a.de"'], ['"http://a.de"']),
        ({"json_schema": {"format": "base64url", "pattern": r"^[\w-]*$"}}, ['"SGk"'], ['"SGk="', '"S"']),
        ({"json_schema": {"format": "email", "enum": ["Bo@X.com", "a@b.de"]}}, ['"Bo@X.com"'], ['"c@b.de"']),
        ({"json_schema": {"patternProperties": {"^x": {}}, "required": ["a"]}}, ['{"a": 1}'], ["{}"]),
        ({"json_schema": {"format": "base64"}}, ['"SGk="', '"SGV5"'], ['"SGk"', '"S"']),
        ({"json_schema": {"type": "string", "format": "postcode"}}, ['"any"'], ["1"]),
        (
            {"json_schema": {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"}},
            ['"a.b@c.de"'],
            ['".a@c.de"', '"a..b@c.de"', '"A@c.de"'],
        ),
        ({"json_schema": {"pattern": r"^(?=.*\d)(?=.*[A-Z]).{3,}$"}}, ['"a1B"'], ['"abC"', '"a12"', '"1B"']),
        (
            {
                "json_schema": {
                    "propertyNames": {"enum": ["red", "blue"]},
                    "additionalProperties": {"const": 1},
                }
            },
            ['{"red": 1}', '{"red": 1, "blue": 1}'],
            ['{"pink": 1}', '{"red": 2}'],
        ),
        ({"json_schema": {"propertyNames": {"maxLength": 2}}}, ['{"ab": 1}'], ['{"abc": 1}']),
        ({"json_schema": {"propertyNames": {"type": "number"}}}, ["{}"], ['{"1": 1}']),
        ({"json_schema": {"propertyNames": {"format": "ipv4"}}}, ['{"1.2.3.4": 1}'], ['{"1.2.3": 1}']),
        ({"json_schema": {"propertyNames": {"format": "uri"}}}, ['{"http://a.de": 1}'], ['{"a b": 1}']),
        (
            {"json_schema": {"propertyNames": {"$ref": "#/$defs/k", "maxLength": 1}, "$defs": {"k": KEYS}}},
            ['{"a": 1}'],
            ['{"bb": 1}', '{"c": 1}'],
        ),
        (
            {"json_schema": {"properties": {"a": {}, "c": {}}, "propertyNames": KEYS}},
            ['{"a": 1}'],
            ['{"c": 1}'],
        ),
        (
            {"json_schema": {"$ref": "#/definitions/Set<1>", "definitions": {"Set<1>": {"const": 1}}}},
            ["1"],
            ["2"],
        ),
        ({"json_schema": PERSON | {"$defs": {"unused": {"$ref": "other.json"}}}}, ['{"b": 1}'], ["{}"]),
        ({"json_schema": {"pattern": r"^\${[a[]}]$"}}, ['"${a}]"', '"${[}]"'], ['"${b}]"']),
        ({"json_schema": {"properties": {"a": {"required": True}}}}, ['{"a": 1}'], ["{}"]),
        (
            {"json_schema": {"items": [{"minimum": 1, "exclusiveMinimum": True}], "additionalItems": False}},
            ["[2]"],
            ["[1]", "[2, 2]"],
        ),
        (
            {"json_schema": {"$dynamicAnchor": "list", "type": "array", "items": {"$dynamicRef": "#list"}}},
            ["[[], [[]]]"],
            ["[1]"],
        ),
        ({"json_schema": GENERIC}, ['{"a": [1], "b": [true]}'], ['{"a": [true]}', '{"b": [1]}']),
        ({"json_schema": {"format": "relative-json-pointer"}}, ['"0#"', '"12/a"'], ['"/a"']),
        ({"json_schema": {"pattern": r"^\S\s$"}}, ['"a\u3000"'], ['"a\x85"', '"\ufeff\u3000"']),
        ({"json_schema": {"pattern": r"^[\s-.]+[a-\s]$"}}, ['"-.a"', '".-"'], ['"aa"', '".b"']),
        ({"json_schema": TREE}, ['{"name": "a", "child": {"name": "b", "age": 1}}'], ['{"name": 1}', "{}"]),
        (
            {"json_schema": PERSON | {"dependencies": {"b": ["c"]}}},
            ['{"b": 1, "c": 2}'],
            ['{"b": 1, "d": 2}'],
        ),
        ({"json_schema": {}}, ["1", '"a"'], ["a"]),
        ({"json_schema": PERSON}, ['{"b": 1}'], ["{}", '{"b": 1.5}', '{"b": 1, "c": 2}']),
        ({"json_schema": PERSON | {"additionalProperties": True}}, ['{"b": 1, "c": 2}'], ["{}"]),
        ({"json_schema": PERSON | {"required": ["b", "c"]}}, ['{"b": 1, "c": 2}'], ['{"b": 1}']),
        (
            {"json_schema": {"allOf": [PERSON, {"properties": {"c": {"const": 2}}}]}},
            ['{"b": 1, "c": 2}'],
            ["{}"],
        ),
    ],
)
def test_schemas_patterns_and_choices(vocab, options, good, bad):
    assert [one for one in good + bad if accepts(vocab, one, **options)] == good


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"enum": [1234567890123456789]}}, "too large"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"json_schema": {"type": "string", "pattern": "^([a-z$"}}, "regex"),
        ({"json_schema": {"$ref": "file:///no/such/schema.json"}}, "schema.json"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_refused(vocab, options, cause):
    with pytest.raises(InvalidRequestError, match=f"cannot be enforced.*{cause}"):
        Constraint.compile(Options(**options), vocab, tenant="")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, "[1, 2]", "[1, 1]"),
        ({"not": {"type": "integer"}}, "1.5", "1" * 5000),
        ({"format": "regex"}, '"[a]"', '"[a"'),
        ({"type": "array", "contains": {"const": 1}}, "[2, 1]", "[2]"),
        ({"not": {"const": 1}, "x-guidance": {"lenient": True}}, "2", "1"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "1.5", "1"),
        ({"oneOf": [{"format": "date"}, {"format": "email"}]}, '"2024-01-01"', "1"),
        ({"type": "array", "contains": {"format": "date"}}, '["2024-01-01"]', '["soon"]'),
        ({"items": {"format": "time", "pattern": "^1$"}, "uniqueItems": True}, '["1"]', '["1", "1"]'),
        ({"type": "string", "pattern": "^(?!x)[a-z]+$"}, '"ax"', '"xa"'),
        ({"type": "string", "pattern": r"^(.)\1$"}, '"aa"', '"ab"'),
        ({"propertyNames": {"pattern": "^a", "format": "email"}}, '{"a@b.de": 1}', '{"a": 1}'),
        ({"$ref": "http://json-schema.org/draft-07/schema#"}, '{"type": "null"}', '{"type": 5}'),
        (
            {"$ref": "#/x/set", "x": {"set": {"$id": "urn:set", "uniqueItems": True, "description": 5}}},
            "[1]",
            "[1, 1]",
        ),
        ({"properties": {"a": {}, "b": {}}, "minProperties": 1}, '{"a": 1}', "{}"),
        (
            PERSON | {"if": {"properties": {"b": {"const": 1}}}, "then": {"required": ["c"]}},
            '{"b": 2}',
            '{"b": 1}',
        ),
        (
            {"$schema": "https://json-schema.org/draft-04/schema", "id": "x", "uniqueItems": True},
            "[]",
            "[1, 1]",
        ),
    ],
    ids=lambda value: str(value)[:60],
)
def test_what_a_grammar_cannot_enforce_is_checked_at_the_end(vocab, schema, good, bad):
    def finish(reply):
        parser = plain_parsers(Options(json_schema=schema), vocab, tenant="")()
        assert parser.constraint.follow(reply)
        return parser.push(reply) + parser.flush()

    assert finish(good) == [good]
    with pytest.raises(ExtractionError, match="breaks a part of its schema"):
        finish(bad)


def check(schema):
    return check_of(Options(json_schema=schema), tenant="")


@pytest.mark.parametrize(
    ("schema", "reply"),
    [
        ({"type": "number"}, "1e999"),
        ({"type": "number"}, "1e" + "9" * 30),
        ({"type": "integer"}, "9" * 5000),
        ({"multipleOf": 0.01}, "19.99"),
        ({"multipleOf": 3}, "3" * 30),
        ({"exclusiveMaximum": 1}, "0." + "9" * 20),
        ({"pattern": "^[[:alpha:]]+[[:punct:]]$"}, '"Hi!"'),
        ({"type": "array"}, "[" * 5000 + "]" * 5000),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_check_passes_what_a_grammar_has_held_exactly(vocab, schema, reply):
    constraint = Constraint.compile(Options(json_schema=schema), vocab, tenant="")
    assert constraint.follow(reply)
    assert check(schema)(reply) is None


LEVELS = {str(level): {"anyOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(60)}
# There are 2**60 ways to the last level. Newer releases of jsonschema-rs remember each level's result for one value,
# so it takes many values to spend the budget in all of them.
NO_INTEGERS = {"items": {"not": {"$ref": "#/$defs/0"}}, "$defs": LEVELS | {"60": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "reply"),
    [
        (NO_INTEGERS, json.dumps([f"word {number}" for number in range(5000)])),
        ({"items": {"not": {"anyOf": [{"const": [n]} for n in range(1000)]}}}, json.dumps([[-1]] * 1000)),
        ({"items": {"not": {"pattern": r"^(a|a)*\1b$"}}}, json.dumps(["a" * 5] * 2000)),
        ({"uniqueItems": True}, "[" * 5000 + "]" * 5000),
    ],
    ids=["references", "alternatives", "backtracking", "depth"],
)
def test_a_reply_that_cannot_be_checked_is_an_error(schema, reply):
    with pytest.raises(ExtractionError, match="could not be checked"):
        check(schema)(reply)


def test_an_error_within_a_check_never_passes_a_value(monkeypatch):
    validator = validation.Validator({"not": {"type": "string"}})
    # The first step is the root's, and the second is inside the `not`.
    monkeypatch.setattr(validation, "len", Mock(side_effect=[1, MemoryError]), raising=False)
    assert not validator.allows("a", validation.Budget())


def test_the_choices_of_a_request_share_one_budget():
    schema = {"items": {"not": {"anyOf": [{"const": [n]} for n in range(1000)]}}}
    shared, reply = check(schema), json.dumps([[-1]] * 120)
    shared(reply)
    with pytest.raises(ExtractionError, match="lower n"):
        shared(reply)
    check(schema)(reply)


def test_a_long_everyday_reply_pays_for_its_own_check():
    shared = check({"uniqueItems": True, "items": PERSON})
    reply = json.dumps([{"b": number} for number in range(1000)])
    assert [shared(reply) for _ in range(128)] == [None] * 128


def test_forced_tokens_take_no_steps_of_their_own(start, kind):
    traffic, memory = start(kind)
    reply = traffic.ask(text(5), max_tokens=100, regex="first: [xy], then: [xy], and the end")
    assert re.fullmatch("first: [xy], then: [xy], and the end", reply.text)
    assert reply.usage.forced_tokens == reply.usage.completion_tokens - 2
    assert len(memory.steps) == 2 + traffic.config.checkpointed


@pytest.mark.parametrize("max_tokens", [0, 1, 3, 7, 8, 9, 12, 100])
def test_jumping_forward_and_masking_token_by_token_agree(start, max_tokens):
    options = {"max_tokens": max_tokens, "regex": "first: [xy], then: [xy]."}
    jumped, scored = start()[0].ask(text(5), **options), start()[0].ask(text(5), logprobs=0, **options)
    assert (jumped.text, jumped.finish_reason) == (scored.text, scored.finish_reason)
    assert jumped.usage.completion_tokens == len(scored.choices[0].logprobs) <= max_tokens


def test_every_token_that_counts_for_a_constraint_is_in_the_reply(start):
    traffic, _ = start()
    assert len(traffic.ask(text(5), max_tokens=30, regex=".{5}", logit_bias={0: 100}).text) == 5
    assert traffic.ask(text(5), max_tokens=30, choices=["a<|marker|><unk>b"]).text == "a<|marker|><unk>b"


def test_a_stop_string_that_cuts_a_constrained_reply_is_reported(start):
    traffic, _ = start()
    assert "stop string" in traffic.ask(text(5), max_tokens=30, choices=["a,b"], stop=",").warning
    assert "stop string" in traffic.ask(text(5), max_tokens=30, json_schema={"const": [1]}, stop="]").warning


def test_a_number_that_is_cut_short_is_no_error(start):
    reply = start()[0].ask(text(5), max_tokens=2, json_schema={"const": 12345})
    assert (reply.text, reply.finish_reason) == ("12", "length")
