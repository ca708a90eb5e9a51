"""Speculative decoding saves steps where it pays, and never changes a reply."""

import itertools
import random

import pytest

from corral.engine.spec_decode.draft_model import DraftModel
from corral.engine.spec_decode.ngram import NgramIndex
from corral.engine.tokens import as_tokens
from tests import tiny
from tests.engine.fake_executor import FakeExecutor
from tests.engine.traffic import CONTEXT, steady_runner, text, tight_config

LETTERS = dict.fromkeys(range(tiny.FIRST_WORD, tiny.FIRST_WORD + 4), 50)
LONG = {"max_tokens": 80, "logit_bias": LETTERS}
SAMPLED = LONG | {"temperature": 1.5, "seed": 3}


@pytest.mark.parametrize(
    ("corpus", "tail", "expected"),
    [
        ([1, 2, 3, 4], [9], (0, [])),
        ([1, 2, 3, 4], [4], (0, [])),
        ([1, 2, 3, 4, 5, 6], [9, 1, 2], (2, [3, 4, 5])),
        ([1, 2, 3, 9, 2, 4], [1, 2], (2, [3, 9, 2])),
        ([2, 3, 2, 4], [2], (1, [4])),
        ([2, 5, -1, 6, 2, 7, 1], [1, 2], (1, [7, 1])),
        ([1, 2, -1, 3], [1], (1, [2])),
    ],
)
def test_the_longest_and_then_the_latest_match_continues(corpus, tail, expected):
    assert NgramIndex(as_tokens(corpus)).find_continuation(as_tokens(tail), 3) == expected


def test_a_match_is_found_anywhere_in_a_long_corpus_that_grows_and_is_cut():
    rng, corpus = random.Random(0), as_tokens()
    index, found = NgramIndex(corpus), 0
    for _ in range(200):
        corpus.extend(rng.choices(range(1000), k=200))
        del corpus[len(corpus) - rng.randrange(9) :]
        end = rng.randrange(20, len(corpus) - 3)
        matched, following = index.find_continuation(corpus[end - 20 : end], 3)
        found += (matched, following) == (20, corpus[end : end + 3].tolist())
    assert found > 190  # The table forgets an n-gram whose place another takes.


@pytest.mark.parametrize("options", [LONG, SAMPLED], ids=["greedy", "sampled"])
def test_a_recent_output_is_drafted_for_its_own_tenant_only(start, kind, options):
    traffic, executor = start(kind, drafts=True)
    plain = start(kind)[0].ask(text(10), **options)
    steps = []
    for tenant in ("a", "b", "a"):
        before = len(executor.steps)
        assert traffic.ask(text(10), tenant=tenant, **options).text == plain.text
        steps.append(len(executor.steps) - before)
    assert steps[2] < 25 < 40 < min(steps[:2])


def test_a_prediction_is_drafted_past_its_mistakes(start):
    plain = start()[0].ask(text(10), **LONG)
    traffic, executor = start(drafts=True)
    reply = traffic.ask(text(10), prediction=plain.text[:40] + "xyz" + plain.text[42:], **LONG)
    assert reply.text == plain.text
    assert reply.usage.accepted_tokens == 80 - len(executor.steps) > 60


@pytest.mark.parametrize("options", [LONG, SAMPLED], ids=["greedy", "sampled"])
def test_a_draft_model_that_agrees_saves_most_steps(start, vocab, kind, options):
    config = tight_config(kind, None)
    runner = steady_runner(FakeExecutor(config, vocab.size), config, step_seconds=0.001)
    traffic, executor = start(
        kind, drafts=True, draft_model=DraftModel(runner, CONTEXT, vocab.size, vocab.size)
    )
    assert traffic.ask(text(30), **options).text == start(kind)[0].ask(text(30), **options).text
    assert len(executor.steps) < 25


def test_a_broken_draft_model_is_set_aside(start, vocab, caplog):
    class Broken(FakeExecutor):
        def decode(self):
            return super().decode() * float("nan")

    config = tight_config("dense", None)
    runner = steady_runner(Broken(config, vocab.size), config, step_seconds=0.001)
    traffic, _ = start(drafts=True, draft_model=DraftModel(runner, CONTEXT, vocab.size, vocab.size))
    assert traffic.ask(text(10), **LONG).text == start()[0].ask(text(10), **LONG).text
    assert caplog.text.count("set aside") == 1


def test_drafting_turns_itself_off_where_a_token_costs_a_step(start):
    traffic, executor = start(drafts=True)
    traffic.runner.clock = lambda: executor.num_computed_tokens
    drafted = [traffic.ask(text(10), **LONG).usage.drafted_tokens for _ in range(6)]
    assert drafted[1] > 0 == drafted[-1]


def test_drafting_stops_where_finding_a_draft_takes_longer_than_it_saves(start):
    """With an ambiguous grammar, checking one draft can take as long as forty steps."""
    traffic, _ = start(drafts=True)
    text_of_reply = traffic.ask(text(10), **LONG).text
    traffic.proposer.clock = (ticks := itertools.count(step=40)).__next__
    assert traffic.ask(text(10), **LONG).text == text_of_reply
    assert next(ticks) == 2 * 40  # It looked once.


@pytest.mark.parametrize(("kind", "pays"), [("dense", True), ("hybrid", False)])
def test_drafts_go_beside_a_prefill_unless_they_would_take_another_pass(start, kind, pays):
    traffic, executor = start(kind, drafts=True)
    traffic.ask(text(10), **LONG)
    traffic.submit(text(10), temperature=0, ignore_eos=True, **LONG)
    traffic.step()
    before = len(executor.steps)
    traffic.submit(text(100, seed=1), max_tokens=1)
    for _ in range(3):
        traffic.step()
    beside = executor.steps[before:]
    assert {len(step) for step in beside} == {2}
    assert any(min(step) > 1 for step in beside) == pays


def test_a_hybrid_model_keeps_the_accepted_start_of_a_short_draft(start):
    plain = start("hybrid")[0].ask(text(10), **LONG)
    traffic, executor = start("hybrid", drafts=True, changes={"rollback_tokens": 19})
    usage = traffic.ask(text(10), prediction=plain.text[:40] + "xyz" + plain.text[42:], **LONG).usage
    assert 0 < usage.accepted_tokens < usage.drafted_tokens
    assert executor.num_computed_tokens == 10 + 79 + usage.drafted_tokens - usage.accepted_tokens
    assert traffic.rollbacks


def test_a_deterministic_request_has_no_drafts(start):
    traffic, _ = start(drafts=True)
    replies = [traffic.ask(text(10), deterministic=True, **LONG) for _ in range(2)]
    assert [reply.usage.drafted_tokens for reply in replies] == [0, 0]
