import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.engine.text import TextStream


def through(pieces, stops):
    stream, out = TextStream(stops), []
    for piece in pieces:
        out.append(stream.push(piece))
        if stream.stopped:
            break
    return [*out, stream.flush()]


@pytest.mark.parametrize(
    ("pieces", "stops", "expected"),
    [
        ([b"\xf0\x9f", b"\xa6\xa9!"], [], ["", "🦩!", ""]),
        ([b"a\xf0\x9f"], [], ["a", ""]),
        ([b"\xff", b"a"], [], ["\ufffd", "a", ""]),
        ([b"red gr", b"een", b" blue"], ["een bl"], ["red gr", "", "", ""]),
        ([b"x blue", b" s"], ["blue sky"], ["x ", "", "blue s"]),
        ([b"aa", b"ab"], ["aab"], ["", "a", ""]),
        ([b"abcd"], ["abcd", "bc"], ["a", ""]),
        ([b"ab"], [""], ["ab", ""]),
    ],
)
def test_pieces_in_and_text_out(pieces, stops, expected):
    assert through(pieces, stops) == expected


@settings(derandomize=True, max_examples=300)
@given(
    st.text("abé🦩", max_size=12),
    st.lists(st.text("abé🦩", max_size=4), max_size=3),
    st.sets(st.integers(0, 30)),
)
def test_every_way_of_cutting_agrees(text, stops, cuts):
    data, bounds = text.encode(), sorted(cuts)
    pieces = [data[start:end] for start, end in zip([0, *bounds], [*bounds, None], strict=True)]
    whole = "".join(through([data], stops))
    assert "".join(through(pieces, stops)) == whole
    assert text.startswith(whole)
    assert not any(stop in whole for stop in stops if stop)
