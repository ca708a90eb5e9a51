"""Fuzzes the output parser with replies that are made of their format's markers, in any order."""

import re

from hypothesis import given, note
from hypothesis import strategies as st

from corral.chat.reasoning import find_reasoning_format
from corral.chat.tools.formats import FORMATS
from corral.engine.output.parser import merge_parts
from tests.chat.replies import make_parser, smallest_pieces
from tests.fuzz.texts import fuzzing, soup

TOOLS = [{"name": "get", "parameters": {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}}]
REASONING_FORMATS = [
    None,
    *map(find_reasoning_format, ["<think>", "<|channel|>analysis<|message|>", "<|channel>thought"]),
]


def allowed_pieces(parser, vocab, text):
    """Yield the pieces of the text that a model could write, since a constraint takes over inside a call."""
    for piece in smallest_pieces(text, vocab):
        tokens, constraint = list(vocab.spell(piece)), parser.constraint
        if not constraint or (constraint.allowed_prefix(tokens) == tokens and constraint.follow(piece)):
            parser.push(piece)
            yield piece


def subschemas(parser, pieces):
    """Parse the pieces, and leave out the tool calls' ids, which are random."""
    parts = merge_parts([part for piece in pieces for part in parser.push(piece)] + parser.flush())
    return [(part.name, part.arguments) if hasattr(part, "arguments") else part for part in parts]


@fuzzing
@given(st.sampled_from(sorted(FORMATS)), st.sampled_from(REASONING_FORMATS), st.data())
def test_any_reply_parses_the_same_whole_and_in_its_smallest_pieces(
    plain_tag_vocab, tool_format, reasoning, data
):
    call = FORMATS[tool_format].write([("get", {"a": 1, "b": "x"})])
    words = [call, *re.findall(r"<[^<>]*>|\w+|.", call, re.DOTALL), "\\", " ", "\n"]
    words += [reasoning.opening, reasoning.closing] if reasoning else []
    start = data.draw(soup(words, most=4)) + call[: data.draw(st.integers(0, len(call)))]
    text = start + data.draw(soup(words))
    writer, whole, split = (
        make_parser(plain_tag_vocab, tool_format, TOOLS, reasoning=reasoning) for _ in range(3)
    )
    pieces = list(allowed_pieces(writer, plain_tag_vocab, text))
    note(f"{tool_format}: {''.join(pieces)!r}")
    assert subschemas(whole, ["".join(pieces)]) == subschemas(split, pieces)
