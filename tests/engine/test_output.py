"""Options that end a reply and edit its text, through a worker."""

import pytest

from corral import InvalidRequestError, Options
from corral.core.requests import Generate
from corral.engine.output import postprocess
from tests import scripted, tiny

ENDING = {"logit_bias": {tiny.IM_END: 50, tiny.FIRST_WORD: 25}, "temperature": 0, "max_tokens": 3}


@pytest.fixture(scope="module")
def greeter(tmp_path_factory):
    return scripted.write(tmp_path_factory.mktemp("scripted") / "greeter.gguf", {"": ["Hello", " there."]})


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "", "stop"),
        ({"min_tokens": 2}, "aa", "stop"),
        ({"custom_token_bans": f"{tiny.IM_END}"}, "aaa", "length"),
        ({"logit_bias": [[tiny.IM_END, False], [tiny.FIRST_WORD, 25]]}, "aaa", "length"),
        ({"render_special": True}, "<|im_end|>", "stop"),
        ({"bypass_eos": True}, "", "length"),
        ({"bypass_eos": True, "render_special": True}, "<|im_end|>" * 3, "length"),
        ({"bypass_eos": True, "stop": "<|im_end|>"}, "", "stop"),
        ({"bypass_eos": True, "regex": "a+"}, "a", "stop"),
    ],
    ids=str,
)
def test_end_tokens(engine, dense, options, text, reason):
    reply = engine.complete(dense, "x", **ENDING | options)
    assert (reply.text, reply.finish_reason) == (text, reason)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": "o th"}, "Hell"),
        ({"stop": "o th", "trim_stop": False}, "Hello th"),
        ({"reply_prefix": "AI: ", "stop": "AI"}, "AI: Hello there."),
        ({"echo": True, "reply_prefix": "|"}, "<|script0|>|Hello there."),
        ({"echo": True, "cutstrings": r"\d.*?l"}, "<|scriptlo there."),
        ({"extract_regex": ["t.*e", "H."]}, "thereHe"),
        ({"trimspace": "Hello", "trimsuffix": "e."}, "ther"),
        ({"banned_strings": "O THERE", "max_tokens": 1}, "Hello"),
        ({"banned_strings": "THERE!", "stop": "ere"}, "Hello th"),
        ({"banned_strings": "There."}, "Hello"),
    ],
    ids=str,
)
def test_streamed_and_whole_replies_are_edited_alike(engine, greeter, options, expected):
    assert engine.complete(greeter, "<|script0|>", temperature=0, **options).text == expected
    deltas = engine.stream_complete(greeter, "<|script0|>", temperature=0, **options)
    assert "".join(delta.text for delta in deltas) == expected


def test_dry_stops_a_loop_unless_a_breaker_interrupts_it(engine, dense):
    looping = {"logit_bias": {tiny.FIRST_WORD: 12}, "temperature": 0, "max_tokens": 12, "dry_multiplier": 5}
    assert "a" * 7 not in engine.complete(dense, "x", **looping).text
    assert engine.complete(dense, "x", dry_sequence_breakers=["a"], **looping).text == "a" * 12


def test_a_grammar_goes_on_where_it_was_cut(engine, dense):
    asked = {"grammar": 'root ::= "123456"', "max_tokens": 4}
    assert engine.complete(dense, "x", **asked).text == "1234"
    resumed = [engine.complete(dense, "x", grammar_retain_state=True, **asked).text for _ in range(2)]
    assert resumed == ["56", "1234"]
    assert engine.complete(dense, "x", **asked).text == "1234"


def test_patterns_cannot_hold_up_other_requests_for_long(monkeypatch):
    monkeypatch.setattr(postprocess, "_CUTSTRINGS_SECONDS", -1)
    with pytest.raises(InvalidRequestError, match="cutstrings takes too long"):
        postprocess.PostProcessor(Options(cutstrings="a(.*b)?")).push("aaa", last=True)
    with pytest.raises(InvalidRequestError, match=r"reply_prefix: .* at most 10000"):
        Options.from_keywords({"reply_prefix": "a" * 10_001})


def test_a_banned_id_must_be_the_models(engine, dense):
    with pytest.raises(InvalidRequestError, match="99999 is not a token"):
        engine.complete(dense, "x", custom_token_bans=[99999])


def test_bans_are_refused_where_the_chat_needs_each_token_at_once(engine, greeter):
    with pytest.raises(InvalidRequestError, match="banned_strings cannot go with tools"):
        engine.chat(greeter, "x", tools=[{"name": "f"}], banned_strings=["abc"])
    assert engine.chat(greeter, "x", banned_strings=["o there"], max_tokens=2, temperature=0).text == ""


def test_a_ban_spares_the_reasoning_tags_unless_it_is_a_whole_tag(engine, tmp_path):
    thinker = scripted.write(tmp_path / "thinker.gguf")

    def said(*banned):
        reply = engine.chat(thinker, "Think", banned_strings=banned, max_tokens=9, temperature=0)
        return reply.choices[0].reasoning, reply.text

    assert said("think", "k", "see.hello") == ("Let me see.", "Hello there.")
    assert said("</think>") == ("Let me see.", "")


def test_the_returned_token_ids_are_those_that_were_used(engine, dense, vocab):
    letters = {tiny.FIRST_WORD: 30, tiny.FIRST_WORD + 1: 30}
    options = Options(
        logit_bias=letters, temperature=2, seed=1, banned_strings="aab", max_tokens=20, max_context_length=80
    )
    prompt = [tiny.FIRST_WORD + index % 9 for index in range(70)]
    started, *deltas, done = engine.run(dense, Generate([prompt], options, return_token_ids=True))
    assert started.prompts == (prompt[30:],)
    tokens = [token for delta in deltas for token in delta.tokens]
    assert (len(tokens), vocab.decode(tokens)) == (20, "".join(delta.text for delta in deltas))
    assert min(done.timings.queue_seconds, done.timings.prompt_seconds, done.timings.reply_seconds) > 0
    started, *deltas, _ = engine.run(dense, Generate([prompt], options))
    assert not (started.prompts or any(delta.tokens for delta in deltas))
