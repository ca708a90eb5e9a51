"""No invalid value is returned as valid, as the `jsonschema` library judges, under seeded random schemas.

Random values stand for a model's replies. One is returned if the grammar allows it and the final check passes it.
"""

import json
import os
import random

import jsonschema
import pytest

from corral import ExtractionError, InvalidRequestError, Options
from corral.chat.tools.formats import FORMATS
from corral.engine.output.parser import plain_parsers
from tests.chat.replies import make_parser, summarize

SCHEMAS, VALUES = int(os.environ.get("FUZZ", "60")), 25
TEXTS = ["a", "b", "ab", "abc", "1", "", "1.2.3.4", "a@b.de", "2024-02-29"]
SCALARS = [*TEXTS, 0, 1, 2, 7, -3, 1.5, True, False, None]
TYPES = ["string", "number", "integer", "boolean", "null", "array", "object"]


def random_schema(rng, depth=0, *, refers=True):
    """Return a schema of one to three keywords. Most are about objects and their keys."""

    def inner():
        return random_schema(rng, depth + 1, refers=refers)

    def keys():
        return rng.sample(TEXTS[:4], rng.randint(1, 2))

    rules = [
        lambda: {"type": rng.choice(TYPES)},
        lambda: {"enum": rng.sample(SCALARS, 5)},
        lambda: {"pattern": rng.choice(["^a", "b$", r"^\d+$", "^(?!a)", "^a$|b"])},
        lambda: {"format": rng.choice(["ipv4", "email", "date"])},
        lambda: {rng.choice(["minLength", "maxLength", "minItems", "maxItems"]): rng.randint(1, 2)},
        lambda: {rng.choice(["minimum", "exclusiveMaximum", "multipleOf"]): rng.randint(1, 3)},
        lambda: {rng.choice(["minProperties", "maxProperties"]): rng.randint(1, 2)},
        lambda: {"required": keys()[:1]},
        lambda: {"uniqueItems": True},
        lambda: {"dependentRequired": {"a": keys()}},
    ]
    if refers:
        rules += [lambda: {"$ref": "#/$defs/shared"}] * 2
    if depth < 2:
        rules += [
            lambda: {rng.choice(["items", "contains", "not", "additionalProperties"]): inner()},
            lambda: {rng.choice(["anyOf", "oneOf", "allOf", "prefixItems"]): [inner(), inner()]},
            lambda: {"if": inner(), "then": inner()},
            lambda: {"patternProperties": {"^a": inner()}},
            *[lambda: {"properties": {key: inner() for key in keys()}}] * 3,
            *[lambda: {"propertyNames": inner()}] * 6,
        ]
    schema = {key: value for rule in rng.sample(rules, rng.randint(1, 3)) for key, value in rule().items()}
    # In Corral a format gives way to these, unless a text can meet both.
    if schema.keys() & {"enum", "pattern"} and "format" in schema:
        schema = {key: schema[key] for key in schema.keys() - {"enum"}} | {"format": "email", "pattern": "^a"}
    return schema


def random_value(rng, depth=0):
    kind, size = rng.random() + depth / 2, rng.randint(0, 2)
    if kind < 0.6:
        return {key: random_value(rng, depth + 1) for key in rng.sample(TEXTS, size)}
    return [random_value(rng, depth + 1) for _ in range(size)] if kind < 0.75 else rng.choice(SCALARS)


def cases():
    """Yield a schema for an object with one random property, and objects to try under it."""
    for seed in range(SCHEMAS):
        rng = random.Random(seed)
        shared = {"shared": random_schema(rng, 1, refers=False)}
        schema = {"type": "object", "properties": {"v": random_schema(rng)}, "$defs": shared}
        yield schema, [{"v": random_value(rng)} for _ in range(VALUES)]


def is_valid(value, schema):
    judge = jsonschema.Draft202012Validator
    return judge(schema, format_checker=judge.FORMAT_CHECKER).is_valid(value)


def test_a_reply_that_its_grammar_allows_fails_exactly_if_it_is_invalid(plain_tag_vocab):
    outcomes = []
    for schema, values in cases():
        try:
            new_parser = plain_parsers(Options(json_schema=schema), plain_tag_vocab, tenant="")
        except InvalidRequestError:
            assert not any(is_valid(value, schema) for value in values), schema
            continue
        for value in values:
            parser = new_parser()
            if not (parser.constraint.follow(text := json.dumps(value)) and parser.constraint.satisfied):
                continue
            parser.push(text)
            try:
                outcomes.append(parser.flush() == [])
            except ExtractionError:
                outcomes.append(False)
            assert outcomes[-1] == is_valid(value, schema), (schema, value)
    assert outcomes.count(True) > outcomes.count(False) > 0


@pytest.mark.parametrize("tool_format", ["hermes", "qwen-xml"])
def test_a_call_that_its_grammar_allows_is_reported_exactly_if_it_is_invalid(plain_tag_vocab, tool_format):
    outcomes = []
    for schema, values in cases():
        for value in values[:6]:
            parser, parts = (
                make_parser(plain_tag_vocab, tool_format, [{"name": "f", "parameters": schema}]),
                [],
            )
            for character in FORMATS[tool_format].write([("f", value)]):
                if parser.constraint and not parser.constraint.follow(character):
                    break
                parts += parser.push(character)
            else:
                ((_, arguments),) = summarize(parts)[2]
                outcomes.append("break its schema" not in (parser.warning or ""))
                assert outcomes[-1] == is_valid(arguments, schema), (schema, arguments)
    assert outcomes.count(True) > outcomes.count(False) > 0
