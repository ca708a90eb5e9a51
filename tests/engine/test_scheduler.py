"""Prefix reuse, continuous batching and preemption in the scheduler, measured in tokens computed."""

import random
from dataclasses import replace
from unittest.mock import Mock

import pytest

from corral.engine.device_profile import SMALL_GPU
from corral.engine.kv_cache.ops import RestoreCheckpoint, SaveCheckpoint
from corral.engine.sched.chunked_prefill import ChunkedPrefillPolicy
from corral.engine.sched.scheduler import Scheduler
from corral.engine.sequence import Sequence
from corral.engine.tokens import as_tokens
from tests import tiny
from tests.engine.fake_executor import logits_after
from tests.engine.traffic import text, tight_config

GREEDY = {"temperature": 0, "ignore_eos": True}


def test_a_prefix_is_computed_once_for_requests_that_arrive_together(start, kind):
    traffic, executor = start(kind)
    ids = [traffic.submit(text(70) + [tiny.FIRST_WORD + i] * 5, max_tokens=1, **GREEDY) for i in range(6)]
    traffic.drain()
    assert executor.num_computed_tokens == 70 + 6 * 5
    assert [traffic.reply(i).usage.cached_tokens for i in ids] == [0] + [70] * 5


def test_choices_share_all_of_a_short_prompt_but_its_last_token(start, kind):
    traffic, executor = start(kind)
    request = traffic.submit(text(9), max_tokens=1, n=3, **GREEDY)
    traffic.drain()
    assert executor.num_computed_tokens == 8 + 3
    assert traffic.reply(request).usage.prompt_tokens == 9


def test_the_next_turn_computes_only_what_is_new(start, kind):
    traffic, _ = start(kind)
    first = traffic.submit(text(50), max_tokens=10, logprobs=0, **GREEDY)
    traffic.drain()
    said = [entry.token for entry in traffic.reply(first).choices[0].logprobs]
    second = traffic.submit(text(50) + said + text(7), max_tokens=1, **GREEDY)
    traffic.drain()
    assert traffic.reply(second).usage.cached_tokens == 59


def test_an_edited_message_resumes_after_the_one_before_it(start, kind):
    traffic, _ = start(kind, changes={"checkpoint_interval": 1000})
    system = [*text(40), tiny.IM_END]
    for edit in range(2):
        request = traffic.submit(system + [tiny.FIRST_WORD + edit] * 30, max_tokens=1, **GREEDY)
        traffic.drain()
    assert traffic.reply(request).usage.cached_tokens == len(system)


def test_a_fork_that_had_no_checkpoint_gets_one(start):
    traffic, _ = start("hybrid", changes={"checkpoint_interval": 1000})
    reused = []
    for edit in range(3):
        request = traffic.submit(text(40) + [tiny.FIRST_WORD + edit] * 30, max_tokens=1, **GREEDY)
        traffic.drain()
        reused.append(traffic.reply(request).usage.cached_tokens)
    assert reused == [0, 0, 40]


def test_tenants_share_nothing(start):
    traffic, _ = start()
    ids = [traffic.submit(text(40), tenant, max_tokens=1, **GREEDY) for tenant in ("a", "b", "a")]
    traffic.drain()
    assert [traffic.reply(i).usage.cached_tokens for i in ids] == [0, 0, 39]


def test_a_decode_gets_a_token_in_every_step_of_a_long_prefill(start):
    traffic, executor = start()
    traffic.submit(text(3), max_tokens=50, **GREEDY)
    traffic.step()
    traffic.submit(text(100, seed=1), max_tokens=1, **GREEDY)
    traffic.drain()
    shared = [step for step in executor.steps if len(step) == 2]
    assert shared == executor.steps[1 : 1 + len(shared)]
    assert (sum(map(sum, shared)), len(shared) > 4) == (100 + len(shared), True)


def test_a_short_prefill_overtakes_a_long_one_without_starving_it(start):
    traffic, executor = start()
    traffic.submit(text(100), max_tokens=1, **GREEDY)
    for seed in range(1, 5):
        traffic.submit(text(6, seed), max_tokens=1, **GREEDY)
    traffic.step()
    assert executor.steps == [[6, 4, 10]]


@pytest.mark.parametrize("steps_before", [0, 2, 8], ids=["queued", "prefill", "decode"])
def test_nothing_is_computed_after_a_cancel(start, steps_before):
    traffic, executor = start()
    request = traffic.submit(text(90), max_tokens=20, n=2, **GREEDY)
    for _ in range(steps_before):
        traffic.step()
    traffic.core.cancel(request)
    assert not traffic.core.busy
    traffic.submit(text(5, seed=1), max_tokens=1, **GREEDY)
    traffic.drain()
    assert executor.steps[steps_before:] == [[5]]


def test_a_full_kv_cache_preempts_and_every_reply_is_complete(start, kind):
    traffic, _ = start(kind, "cells")
    ids = [traffic.submit(text(10, seed), max_tokens=100, **GREEDY) for seed in range(4)]
    traffic.drain()
    assert [traffic.reply(i).usage.completion_tokens for i in ids] == [100] * 4
    assert 0 < traffic.core.scheduler.num_preemptions < 20


def test_a_deterministic_request_runs_alone_and_reuses_nothing(start):
    traffic, executor = start()
    traffic.submit(text(30), max_tokens=2, **GREEDY)
    request = traffic.submit(text(30), max_tokens=2, deterministic=True, **GREEDY)
    traffic.drain()
    assert executor.steps == [[20], [10], [1], [20], [10], [1]]
    assert traffic.reply(request).usage.cached_tokens == 0


@pytest.mark.parametrize("apart", [{"exclusive": True}, {"adapters": (0.5,)}], ids=str)
def test_a_sequence_that_cannot_share_a_batch_holds_up_no_later_one_and_then_has_its_turn(apart):
    scheduler = Scheduler(tight_config("dense", None))
    first, later = Sequence(as_tokens(text(4))), Sequence(as_tokens(text(4, 1)))
    waiters = [Sequence(as_tokens(text(4, seed)), **apart) for seed in (2, 3, 4)]
    for sequence in (first, *waiters, later):
        scheduler.add(sequence)
    scheduler.admit()
    assert scheduler.running == [first, later]
    scheduler.remove(waiters.pop(0))
    scheduler.admit()
    scheduler.remove(first)
    turns = []
    while len(turns) < 5:
        scheduler.admit()
        turns.append(scheduler.running[:])
        for sequence in turns[-1]:
            scheduler.remove(sequence)
    assert [one for turn in turns for one in turn if one is not later] == waiters
    assert max(map(len, turns)) == (1 if "exclusive" in apart else 2)


def test_a_deterministic_request_waits_only_for_earlier_ones(start):
    traffic, _ = start()
    lengths = {"earlier": 20, "deterministic": 5, "brief": 2, "long": 60}
    for seed, (name, max_tokens) in enumerate(lengths.items()):
        traffic.submit(
            text(4, seed), name, max_tokens=max_tokens, deterministic=name == "deterministic", **GREEDY
        )
        traffic.step()
    traffic.drain()
    assert [done.request.tenant for done in traffic.answered] == ["brief", "earlier", "deterministic", "long"]


def test_a_prompt_that_waits_is_not_matched_again_in_every_step(start):
    traffic, _ = start("dense", "cells")
    for length, seed in (
        (60, 0),
        (61, 0),
        (90, 1),
    ):  # One waits for the first one's prefix, and one for room.
        traffic.submit(text(length, seed), max_tokens=30, **GREEDY)
    cache = traffic.core.scheduler.cache
    cache.match_prefix = Mock(wraps=cache.match_prefix)
    traffic.drain()
    assert cache.match_prefix.call_count <= 8


def test_removing_a_queued_sequence_compares_it_with_no_other():
    class Counted(Sequence):
        __eq__, __hash__ = Mock(return_value=False), Sequence.__hash__

    scheduler, sequences = (
        Scheduler(tight_config("dense", None)),
        [Counted(as_tokens([1])) for _ in range(100)],
    )
    for sequence in sequences:
        scheduler.add(sequence)
    for sequence in reversed(sequences):
        scheduler.remove(sequence)
    assert not (scheduler.waiting or Counted.__eq__.called)


def test_prompts_of_nearly_one_length_share_the_passes_of_a_recurrent_model(start):
    def passes(min_pass_tokens):
        device = replace(SMALL_GPU, min_pass_tokens=min_pass_tokens)
        traffic, executor = start("hybrid", changes={"device": device, "token_budget": 200})
        for seed in range(6):
            traffic.submit(text(20 + seed, seed), max_tokens=10, **GREEDY)
        traffic.drain()
        return executor.passes

    assert passes(SMALL_GPU.min_pass_tokens) < passes(1)


@pytest.mark.parametrize("kind", ["hybrid", "window"])
def test_on_a_gpu_only_a_long_prompt_is_checkpointed_and_that_on_the_device(start, kind):
    traffic, _ = start(kind, changes={"device": SMALL_GPU, "checkpoint_interval": 1000})
    cached = [
        traffic.ask([*text(length), tiny.IM_END, *text(20, seed)]).usage.cached_tokens
        for length in (20, 80)
        for seed in (1, 2)
    ]
    assert cached == [0, 0, 0, 81]
    assert not any(isinstance(op, SaveCheckpoint | RestoreCheckpoint) for op in traffic.kv_ops)


def test_choices_share_the_scoring_of_their_prompt(start, kind):
    traffic, executor = start(kind)
    first, *others = traffic.ask(text(50), n=3, prompt_logprobs=1, max_tokens=2).choices
    assert [choice.prompt_logprobs for choice in others] == [first.prompt_logprobs] * 2
    assert executor.num_computed_tokens == 49 + 3 * 2


def test_no_more_replies_are_made_at_once_than_the_limit(start):
    traffic, executor = start(changes={"parallel": 2})
    for seed in range(5):
        traffic.submit(text(4, seed), max_tokens=5, ignore_eos=True)
    traffic.drain()
    assert max(map(len, executor.steps)) == 2


@pytest.mark.parametrize("seed", range(3))
def test_a_sequence_may_be_rewound_and_may_skip_steps(start, kind, seed, vocab):
    traffic, _ = start(kind, "cells")
    scheduler, rng, checked = traffic.core.scheduler, random.Random(seed), 0
    policy = ChunkedPrefillPolicy(traffic.config, traffic.runner.costs)
    for length in (30, 35, 40):
        scheduler.add(Sequence(as_tokens(text(length))))
    for _ in range(150):
        scheduler.admit()
        batch, sequences = scheduler.schedule(policy.plan_step(scheduler.running))
        for sequence, rows in zip(sequences, traffic.runner.execute(batch), strict=True):
            for row in rows:
                assert (row == logits_after(sequence.tokens, vocab.size)).all()
                sequence.prefill_done, checked = True, checked + 1
        for sequence in scheduler.running:
            if rng.random() < 0.1 or len(sequence.tokens) > 70:
                del sequence.tokens[max(len(sequence.tokens) - rng.randrange(8), 30) :]
                scheduler.rewind(sequence, len(sequence.tokens))
            elif not sequence.num_uncomputed_tokens and rng.random() < 0.7:
                sequence.tokens.extend(text(1, rng.random()))
        scheduler.cache.check()
    assert checked > 150
