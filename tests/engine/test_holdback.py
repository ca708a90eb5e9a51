"""Text that is held back while it streams: partial markers, stop strings and post-processing."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral import Options
from corral.engine.output.detokenizer import StopChecker
from corral.engine.output.holdback import HoldbackMatcher
from corral.engine.output.postprocess import PostProcessor


def until_stop(pieces, stops):
    checker, out = StopChecker(stops), []
    for piece in pieces:
        out.append(checker.push(piece))
        if checker.stop:
            break
    return [*out, checker.flush()]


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
    assert until_stop(pieces, stops) == expected


@settings(max_examples=300)
@given(
    st.text("abé🦩", max_size=12),
    st.lists(st.text("abé🦩", max_size=4), max_size=3),
    st.sets(st.integers(0, 12)),
)
def test_every_way_of_splitting_agrees(text, stops, cuts):
    bounds = sorted(cuts)
    pieces = [text[start:end] for start, end in zip([0, *bounds], [*bounds, None], strict=True)]
    whole = "".join(until_stop([text], stops))
    assert "".join(until_stop(pieces, stops)) == whole
    assert text.startswith(whole)
    assert not any(stop in whole for stop in stops if stop)


def edited(pieces, **options):
    postprocessor = PostProcessor(Options(**options))
    return [*map(postprocessor.push, pieces), postprocessor.push("", last=True)]


@pytest.mark.parametrize(
    ("pieces", "options", "expected"),
    [
        (["A", "I: hi ", "you ", ""], {"trimspace": "AI:"}, ["", "hi", " you", "", ""]),
        (["A", "h "], {"trimspace": "AI:"}, ["", "Ah", ""]),
        ([" a <", "e> b <e", ">"], {"trimsuffix": "<e>"}, ["a", " <e> b", "", ""]),
        (["a<b>", "c</b>é"], {"cutstrings": ["<.*?>", r"\pL$"]}, ["", "", "ac"]),
        (["x1 y2", "2 z3"], {"extract_regex": [r"y\d+", "q", r"x(\d)"]}, ["", "", "y22x1"]),
        (["abc"], {"extract_regex": r"\d"}, ["", "abc"]),
        (["-1 2-"], {"cutstrings": "1", "extract_regex": ".*2", "trimspace": "-"}, ["", "2"]),
        ([" a "], {"trimspace": []}, [" a ", ""]),
    ],
    ids=str,
)
def test_postprocessing(pieces, options, expected):
    assert edited(pieces, **options) == expected


SHORT_TEXTS = st.lists(st.text("ab ", max_size=3), max_size=2)


@settings(max_examples=300)
@given(st.lists(st.text("ab \n", max_size=3), max_size=5), SHORT_TEXTS, SHORT_TEXTS)
def test_a_stream_is_trimmed_as_the_whole_text_would_be(pieces, prefixes, suffixes):
    text = "".join(pieces)
    for prefix in prefixes:
        text = text.removeprefix(prefix).strip()
    for suffix in suffixes:
        text = text.removesuffix(suffix).strip()
    assert "".join(edited(pieces, trimspace=prefixes, trimsuffix=suffixes)) == text


@settings(max_examples=300)
@given(st.lists(st.text("ab<", max_size=4), max_size=4), st.text("ab<", max_size=8), st.integers(0, 8))
def test_the_longest_incomplete_marker_is_held_back(markers, text, start):
    partial = {marker[:length] for marker in markers for length in range(1, len(marker))}
    expected = next((at for at in range(start, len(text)) if text[at:] in partial), len(text))
    assert HoldbackMatcher(markers).partial_start(text, start) == expected
