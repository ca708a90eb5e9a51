"""Structured output: what grammars, schemas and patterns accept, and the tokens that they force."""

import re

import pytest
from llguidance.gbnf_to_lark import GrammarParser

from corral import InvalidRequestError, Options
from corral.engine.structured_output.constraint import Constraint
from corral.engine.structured_output.gbnf import to_lark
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
        ("root ::= . . ", ["a\n"], ["a"]),
        ('root ::= "(" root ")" | ""', ["", "(())"], ["(()"]),
        (
            '# note\nroot ::= start Start a-b a_b\nstart ::= "1"\nStart ::= "2"\na-b ::= "3"\na_b ::= "4"',
            ["1234"],
            ["1134"],
        ),
        ('root ::= "a"? "b"* "c"{2} "d"{1,} "e"{0}', ["ccd", "abbccdd"], ["cd", "ccde"]),
        ('root ::= item ("," item)*\r\nitem ::= [0-9]+ | "[" root "]"\r\n', ["1,[22,3]"], ["1,", "[]"]),
    ],
)
def test_gbnf(vocab, grammar, good, bad):
    assert [one for one in good + bad if accepts(vocab, one, grammar=grammar)] == good


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("root ::= (", r"Expected '\)'"),
        ('start ::= "a"', "no rule 'root'"),
        ("root ::= other", "no rule 'other'"),
        ('root ::= "a', "end of input"),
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


def test_the_override_of_llguidances_parse_char_keeps_escapes_whole():
    """This fails if llguidance renames the private method, which silently turns the override off."""
    assert '"éa🦩b"' in to_lark(r'root ::= "\u00e9a\U0001F9A9b"')
    assert r"/[\x{e9}\x{61}]/" in to_lark(r"root ::= [\u00e9a]")


def test_llguidance_still_strips_the_zeros_of_an_escape():
    """When this fails, the cause is gone upstream, and the override in gbnf.py can go."""
    assert r"\ue9a" in str(GrammarParser().parse(r'root ::= "\u00e9a"')["root"].alternatives)


UUID4 = "0b9f3c1e-2d7a-4c55-9e10-6f1a2b3c4d5e"
TAGGED = {
    "discriminator": {"propertyName": "k"},
    "oneOf": [{"type": "object", "properties": {"k": {"const": tag}}} for tag in "ab"],
}
PERSON = {"type": "object", "properties": {"b": {"type": "integer"}}, "required": ["b"]}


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
        ({"json_schema": {"type": "integer", "minimum": 2**53 + 1}}, "too large"),
        ({"json_schema": {"oneOf": [PERSON, {"type": "object", "properties": {"c": {}}}]}}, "may overlap"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"json_schema": {"type": "string", "pattern": "^([a-z$"}}, "unclosed"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {"const": 1}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"type": "string", "format": "postcode"}}, "postcode"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_refused(vocab, options, cause):
    with pytest.raises(InvalidRequestError, match=f"cannot be enforced.*{cause}"):
        Constraint.compile(Options(**options), vocab, tenant="")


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
