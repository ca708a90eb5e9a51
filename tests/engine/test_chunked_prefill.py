"""The cost model and the pace, against made-up machines."""

import random

import numpy as np
import pytest

from corral.engine.config import SchedulerConfig
from corral.engine.kv_cache.slot import Slot
from corral.engine.sched import chunked_prefill
from corral.engine.sched.cost_model import BatchShape, StepCostModel
from corral.engine.sequence import Sequence
from corral.engine.tokens import as_tokens

LIMITS = SchedulerConfig(cells=8192, slots=8, token_budget=512, max_outputs=128)


def small_cpu(work):
    base = np.interp(work.tokens, [1, 2, 8, 64, 512], [10, 22, 40, 100, 700]) / 1000
    return base + work.cells * (5e-6 if work.tokens < 64 else 2e-6)


def large_cpu(work):
    return 0.15 + 0.05 * work.tokens


def gpu(work):
    return 0.01 + work.tokens * 1e-4


def work(tokens, depth):
    return BatchShape(tokens, 1, tokens * depth)


def trained(machine):
    rng, costs = random.Random(0), StepCostModel(machine(work(1, 0)), 63)
    for _ in range(1500):
        step = work(rng.choice([1, 1, 1, 2, 8, 16, 32, 64, 128, 256, 512]), rng.randrange(2000))
        costs.observe(step, machine(step) * rng.uniform(0.9, 1.1))
    return costs


@pytest.mark.parametrize("machine", [small_cpu, large_cpu, gpu])
def test_it_learns_a_machines_curve(machine):
    costs = trained(machine)
    for step in (work(tokens, depth) for tokens in (1, 2, 8, 32, 64, 512) for depth in (200, 1500)):
        assert costs.seconds(step) == pytest.approx(machine(step), rel=0.25)


def test_a_slowdown_seen_at_one_size_applies_to_all():
    costs = trained(small_cpu)
    for _ in range(30):
        costs.observe(work(1, 500), 2 * small_cpu(work(1, 500)))
    assert costs.seconds(work(8, 500)) == pytest.approx(2 * small_cpu(work(8, 500)), rel=0.25)


def sequence(computed, gap, streaming=False):
    slot = Slot(0, "", tokens=as_tokens([0] * computed))
    return Sequence(as_tokens([0] * (computed + gap)), prefill_done=streaming, slot=slot)


def prefill(machine, *streams):
    """The seconds of each step of a prompt of 1,500 tokens."""
    costs, steps, done = trained(machine), [], 0
    while done < 1500:
        chunk = chunked_prefill.choose_token_budget([*streams, sequence(done, 1500 - done)], costs, LIMITS)
        steps.append(machine(work(min(chunk, 1500 - done), done + chunk / 2)))
        done += chunk - len(streams)
    return steps


@pytest.mark.parametrize("machine", [small_cpu, large_cpu])
def test_a_prompt_beside_a_stream_pauses_it_briefly_and_is_not_much_slower(machine):
    alone, beside = prefill(machine), prefill(machine, sequence(50, 1, prefill_done=True))
    assert max(beside) < sum(alone) / 12
    assert sum(beside) < 1.7 * sum(alone)


def test_a_prompt_stands_back_for_streams_that_end_soon_but_not_for_ever():
    costs, prompt, stream = trained(small_cpu), sequence(0, 1500), sequence(50, 1, prefill_done=True)
    stream.max_length = 100  # And as each such stream ends, another takes its place.
    waited = sum(
        chunked_prefill.choose_token_budget([stream, prompt], costs, LIMITS) == 1 for _ in range(1000)
    )
    assert 50 < waited < sum(prefill(small_cpu)) / small_cpu(work(1, 50))


def test_steps_that_are_brief_anyway_stay_large():
    assert len(prefill(gpu, sequence(50, 1, prefill_done=True))) == 3


def test_a_prompt_does_not_end_in_a_chunk_too_small_for_the_fast_kernel():
    assert chunked_prefill.choose_token_budget([sequence(0, 540)], trained(small_cpu), LIMITS) == 448
