"""The step cost model, and the token budgets of chunked prefill, against made-up machines."""

import random

import numpy as np
import pytest

from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.slot import Slot
from corral.engine.sched.chunked_prefill import ChunkedPrefillPolicy
from corral.engine.sched.cost_model import BatchShape, StepCostModel
from corral.engine.sequence import Sequence
from corral.engine.tokens import as_tokens

CONFIG = SchedulerConfig(cells=8192, slots=8, token_budget=512, max_outputs=128)


def small_cpu(batch):
    base = np.interp(batch.tokens, [1, 2, 8, 64, 512], [10, 22, 40, 100, 700]) / 1000
    return base + batch.cells * (5e-6 if batch.tokens < 64 else 2e-6)


def large_cpu(batch):
    return 0.15 + 0.05 * batch.tokens


def gpu(batch):
    return 0.01 + batch.tokens * 1e-4


def shape(tokens, depth):
    return BatchShape(tokens, 1, tokens * depth)


def trained(machine):
    rng, costs = random.Random(0), StepCostModel(machine(shape(1, 0)), CONFIG.device)
    for _ in range(1500):
        step = shape(rng.choice([1, 1, 1, 2, 8, 16, 32, 64, 128, 256, 512]), rng.randrange(2000))
        costs.observe(step, machine(step) * rng.uniform(0.9, 1.1))
    return costs


@pytest.mark.parametrize("machine", [small_cpu, large_cpu, gpu])
def test_the_cost_model_learns_a_machines_curve(machine):
    costs = trained(machine)
    for step in (shape(tokens, depth) for tokens in (1, 2, 8, 32, 64, 512) for depth in (200, 1500)):
        assert costs.seconds(step) == pytest.approx(machine(step), rel=0.25)


def test_a_slowdown_seen_at_one_size_applies_to_all():
    costs = trained(small_cpu)
    for _ in range(30):
        costs.observe(shape(1, 500), 2 * small_cpu(shape(1, 500)))
    assert costs.seconds(shape(8, 500)) == pytest.approx(2 * small_cpu(shape(8, 500)), rel=0.25)


@pytest.mark.parametrize("machine", [small_cpu, large_cpu])
@pytest.mark.parametrize("stall", [3, 10, 100, 10_000])
def test_a_stall_in_the_first_timing_does_not_rule_out_the_sizes_of_drafts(machine, stall):
    def after_a_short_reply(first_timing):
        costs = StepCostModel(first_timing, CONFIG.device)
        for step in [shape(30, 15), *[shape(1, 30)] * 20]:
            costs.observe(step, machine(step))
        return [costs.seconds(shape(tokens, 30)) for tokens in (1, 2, 4, 8)]

    one_token = machine(shape(1, 0))
    assert after_a_short_reply(stall * one_token) == pytest.approx(after_a_short_reply(one_token), rel=0.4)


def test_a_fast_step_without_an_output_is_no_sign_of_a_stall():
    costs = StepCostModel(1, CONFIG.device)
    for _ in range(20):
        costs.observe(shape(1, 0), 1)
    costs.observe(BatchShape(tokens=4, outputs=0, cells=0), 0.1)  # Most of this model is its vocabulary.
    assert costs.seconds(shape(1, 0)) == pytest.approx(1, rel=0.25)


def sequence(computed, uncomputed, prefill_done=False):
    running = Sequence(as_tokens([0] * (computed + uncomputed)), prefill_done=prefill_done)
    running.slot = Slot(0, "", tokens=as_tokens([0] * computed))
    return running


def prefill(machine, *decodes):
    """Return the duration of each step of a prefill of 1,500 tokens beside these decodes."""
    policy, steps, done = ChunkedPrefillPolicy(CONFIG, trained(machine)), [], 0
    while done < 1500:
        chunk = policy.plan_step([*decodes, sequence(done, 1500 - done)])
        steps.append(machine(shape(min(chunk, 1500 - done), done + chunk / 2)))
        done += chunk - len(decodes)
    return steps


@pytest.mark.parametrize("machine", [small_cpu, large_cpu])
def test_a_prefill_beside_a_decode_delays_it_briefly_and_is_not_much_slower(machine):
    alone, beside = prefill(machine), prefill(machine, sequence(50, 1, prefill_done=True))
    assert max(beside) < sum(alone) / 12
    assert sum(beside) < 1.7 * sum(alone)


def test_a_prefill_is_postponed_for_decodes_that_end_soon_but_not_for_ever():
    policy = ChunkedPrefillPolicy(CONFIG, trained(small_cpu))
    prompt, decode = sequence(0, 1500), sequence(50, 1, prefill_done=True)
    decode.max_length = 100  # And as each such decode ends, another takes its place.
    waited = [policy.plan_step([decode, prompt]) for _ in range(1000)].count(1)
    assert 50 < waited < sum(prefill(small_cpu)) / small_cpu(shape(1, 50))


def test_steps_that_are_brief_anyway_stay_large():
    assert len(prefill(gpu, sequence(50, 1, prefill_done=True))) == 3
