import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.engine.text import TextStream


def through(pieces, stops):
    stream, out = TextStream(stops), []
    for piece in pieces:
        out.append(stream.push(piece))
        if stream.stop:
            break
    return [*out, stream.flush()]


@pytest.mark.parametrize(
    ("pieces", "stops", "expected"),
    [
        (["red gr", "een", " blue"], ["een bl"], ["red gr", "", "", ""]),
        (["x blue", " s"], ["blue sky"], ["x ", "", "blue s"]),
        (["aa", "ab"], ["aab"], ["", "a", ""]),
        (["abcd"], ["abcd", "bc"], ["a", ""]),
        (["ab"], [""], ["ab", ""]),
    ],
)
def test_pieces_in_and_text_out(pieces, stops, expected):
    assert through(pieces, stops) == expected


@settings(derandomize=True, max_examples=300)
@given(
    st.text("abé🦩", max_size=12),
    st.lists(st.text("abé🦩", max_size=4), max_size=3),
    st.sets(st.integers(0, 12)),
)
def test_every_way_of_cutting_agrees(text, stops, cuts):
    bounds = sorted(cuts)
    pieces = [text[start:end] for start, end in zip([0, *bounds], [*bounds, None], strict=True)]
    whole = "".join(through([text], stops))
    assert "".join(through(pieces, stops)) == whole
    assert text.startswith(whole)
    assert not any(stop in whole for stop in stops if stop)
