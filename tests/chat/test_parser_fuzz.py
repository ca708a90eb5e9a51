"""Replies made of the markers of their format, in any order."""

import re

from hypothesis import given, note
from hypothesis import strategies as st

from corral.chat.reasoning import find_reasoning_format
from corral.chat.tools.formats import FORMATS
from corral.engine.output.parser import joined
from tests.chat.replies import atoms, parser
from tests.fuzz.texts import fuzzing, soup

TOOLS = [{"name": "get", "parameters": {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}}]
THINKINGS = [
    None,
    *map(find_reasoning_format, ["<think>", "<|channel|>analysis<|message|>", "<|channel>thought"]),
]


def writable(reader, vocab, text):
    """The pieces of the text that a model could write, since a constraint takes over inside a call."""
    for atom in atoms(text, vocab):
        tokens, constraint = list(vocab.spell(atom)), reader.constraint
        if not constraint or (constraint.allowed(tokens) == tokens and constraint.follow(atom)):
            reader.push(atom)
            yield atom


def parts_of(reader, pieces):
    """Without the calls' ids, which are random."""
    parts = joined([part for piece in pieces for part in reader.push(piece)] + reader.flush())
    return [(part.name, part.arguments) if hasattr(part, "arguments") else part for part in parts]


@fuzzing
@given(st.sampled_from(sorted(FORMATS)), st.sampled_from(THINKINGS), st.data())
def test_any_reply_reads_the_same_whole_and_in_its_smallest_pieces(spelling_vocab, form, thinking, data):
    call = FORMATS[form].write([("get", {"a": 1, "b": "x"})])
    words = [call, *re.findall(r"<[^<>]*>|\w+|.", call, re.DOTALL), "\\", " ", "\n"]
    words += [thinking.opening, thinking.closing] if thinking else []
    start = data.draw(soup(words, most=4)) + call[: data.draw(st.integers(0, len(call)))]
    text = start + data.draw(soup(words))
    writer, whole, split = (parser(spelling_vocab, form, TOOLS, thinking=thinking) for _ in range(3))
    pieces = list(writable(writer, spelling_vocab, text))
    note(f"{form}: {''.join(pieces)!r}")
    assert parts_of(whole, ["".join(pieces)]) == parts_of(split, pieces)
