"""Fuzzes the parsers of what clients send: durations, GBNF grammars and the pipe protocol."""

import io
import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.compat.pipe import Pipe
from corral.config.options import Options
from corral.core import units
from corral.core.errors import InvalidRequestError
from corral.engine.structured_output.constraint import Constraint
from corral.llama.model import Model
from tests.fuzz.texts import fuzzing, soup


@pytest.fixture(scope="module")
def model(dense):
    return Model(dense)


@fuzzing
@given(
    soup([*"019.-+ hmsµ٣e_", "ms", "inf", "nan", "9" * 400]) | st.floats() | st.integers(-(10**400), 10**400)
)
def test_a_duration_is_refused_in_our_words_or_is_a_length_of_time(value):
    try:
        seconds = units.parse_duration(value)
    except ValueError as error:
        assert str(error).startswith("must be seconds")
    else:
        assert 0 <= seconds <= math.inf


GBNF_WORDS = [
    *'"[]^-()|*+?.{},\\# \n',
    "root",
    "a",
    "\na ::= ",
    '"x"',
    "[a-z]",
    "[z-a]",
    "[]",
    "{2,1}",
    "{0}",
]
GBNF_WORDS += ["{99999999999}", "{²}", "\\x", "\\x00", "\\ud800", "\\UFFFFFFFF", "<s>", "<[1]>", "!"]


@fuzzing
@given(soup(GBNF_WORDS, most=8))
def test_a_grammar_is_refused_or_can_be_followed(model, text):
    with suppress(InvalidRequestError):
        constraint = Constraint.compile(Options(grammar=f"root ::= {text}"), model.vocab, tenant="")
        forced = constraint.forced_tokens()
        assert constraint.allowed_prefix(forced) == forced


PIPE_WORDS = [
    b".app$",
    b".appn$",
    b".gen$",
    b".echo$",
    b".done$",
    b"$",
    b"\r",
    b"\xff",
    b"\xc3",
    b"\0",
    b"<s>",
]


@fuzzing
@given(st.lists(st.lists(st.sampled_from(PIPE_WORDS) | st.binary(max_size=2), max_size=3).map(b"".join)))
def test_the_pipe_ends_each_reply_once_and_writes_only_its_protocol(engine, dense, lines):
    sent, output = b"\n".join(lines), io.BytesIO()
    Pipe(engine, str(dense), Options(max_tokens=3, seed=0), output, lambda _: None).serve(io.BytesIO(sent))
    written = output.getvalue().splitlines()
    assert written.count(b".done$") == sum(line.startswith(b".gen$") for line in sent.split(b"\n"))
    assert all(line == b".done$" or line.startswith((b".app$", b".appn$")) for line in written)
