"""The schemas that pydantic and zod write for everyday types are enforced, as those libraries themselves judge.

For each type, a usual value must be allowed, and random replies that Corral returns must be valid.
"""

import enum
import ipaddress
import json
import shutil
import subprocess
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Field

from corral import ExtractionError, Options
from corral.engine.output.parser import plain_parsers
from tests.chat.conftest import write_vocab

PACKAGES = ["zod@4.6.7", "zod-to-json-schema@3.25.2"]
REPLIES, MAX_TOKENS = 20, 400
ID = "0b9f3c1e-2d7a-4c55-9e10-6f1a2b3c4d5e"


class Color(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


PYDANTIC_TYPES = {
    "optional": (int | None, None),
    "date": (date, "2024-02-29"),
    "datetime": (datetime, "2024-02-29T10:00:00+01:00"),
    "time": (time, "10:00:00Z"),
    "timedelta": (timedelta, "P1DT2H"),
    "uuid": (UUID, ID),
    "uuid4": (pydantic.UUID4, ID),
    "email": (pydantic.EmailStr, "ada@example.com"),
    "url": (pydantic.AnyUrl, "https://example.com/a?b=c"),
    "ipv4": (ipaddress.IPv4Address, "192.0.2.1"),
    "any ip": (pydantic.IPvAnyAddress, "192.0.2.1"),
    "base64": (pydantic.Base64Bytes, "SGk="),
    "path": (Path, "a/b.txt"),
    "set": (set[Color], ["red", "blue"]),
    "tuple": (tuple[int, bool], [1, True]),
    "tagged union": (
        Annotated[Cat | Dog, Field(discriminator="kind")],
        {"kind": "dog", "friend": {"kind": "dog"}},
    ),
    "keys of an enum": (dict[Color, bool], {"blue": True}),
    "keys of a literal": (dict[Literal["a", "b"], bool], {"a": True}),
    "keys of a pattern": (dict[Annotated[str, Field(pattern=r"^k\d$")], bool], {"k1": True}),
    "short keys": (dict[Annotated[str, Field(max_length=3)], bool], {"abc": True}),
    "keys that are dates": (dict[date, bool], {"2024-02-29": True}),
    "keys that are UUIDs": (dict[UUID, bool], {ID: True}),
    "few keys": (Annotated[dict[Color, bool], Field(min_length=1)], {"red": True}),
}


@pytest.fixture(scope="module")
def vocab(tmp_path_factory):
    return write_vocab(tmp_path_factory.mktemp("vocab"), [])


def allows(vocab, schema, value):
    parser = plain_parsers(Options(json_schema=schema), vocab, tenant="")()
    parser.push(text := json.dumps(value))
    parser.flush()
    return parser.constraint.follow(text) and parser.constraint.satisfied


def random_replies(vocab, schema):
    """Return the replies of a model that picks at random, without those that ran on or ended in an error."""
    new_parser, random, replies = (
        plain_parsers(Options(json_schema=schema), vocab, tenant=""),
        np.random.default_rng(0),
        [],
    )
    pieces = [vocab.piece(token) for token in range(vocab.size)]
    eagerness = np.array([3.0 * (piece in (b'"', b"]", b"}", b"@", b".")) for piece in pieces], np.float32)
    eagerness[[not piece.isascii() for piece in pieces]] = -20  # zod counts a string's length in UTF-16.
    for _ in range(REPLIES):
        parser, written = new_parser(), b""
        for _ in range(MAX_TOKENS):
            bits = np.frombuffer(parser.constraint.allowed_bits(), np.uint8)
            allowed = np.unpackbits(bits, count=vocab.size, bitorder="little")
            logits = np.where(allowed, eagerness + random.gumbel(size=vocab.size), -np.inf)
            if (token := int(logits.argmax())) in vocab.ends:
                parser.push(written.decode())
                try:
                    parser.flush()
                except ExtractionError:
                    break
                replies.append(written.decode())
                break
            parser.constraint.accept(token)
            written += pieces[token]
    assert replies, schema
    return replies


@pytest.mark.parametrize("name", PYDANTIC_TYPES)
def test_pydantic(vocab, name):
    kind, value = PYDANTIC_TYPES[name]
    model = pydantic.create_model("Record", value=(kind, ...))
    assert allows(vocab, model.model_json_schema(), {"value": value})
    for reply in random_replies(vocab, model.model_json_schema()):
        model.model_validate_json(reply)


def test_zod(vocab, tmp_path):
    subprocess.run(
        [shutil.which("npm"), "install", "--silent", "--ignore-scripts", "--prefix", tmp_path, *PACKAGES],
        check=True,
    )
    script = shutil.copy(Path(__file__).with_name("zod_types.mjs"), tmp_path)

    def run(command, given=None):
        return json.loads(
            subprocess.check_output(["node", script, command], input=json.dumps(given).encode())
        )

    types = run("schemas")
    assert [name for name, (schema, value) in types.items() if not allows(vocab, schema, value)] == []
    replies = [
        [name, reply] for name, (schema, _) in types.items() for reply in random_replies(vocab, schema)
    ]
    assert dict(run("check", replies)) == {}
