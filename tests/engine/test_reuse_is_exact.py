"""Whatever is shared, evicted, preempted, offloaded, loaded or drafted, each reply is what a cold run gives."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from corral.backends.llamacpp.kv_sizes import context_size_of
from corral.engine.device_profile import CPU, SMALL_GPU
from corral.engine.kv_cache.ops import CopyKV, SaveCheckpoint
from corral.engine.sampling import Sampler
from corral.engine.sampling.logprobs import compute_logprob
from corral.engine.sched import scheduler
from corral.engine.tokens import as_tokens
from corral.llama.context import Context
from corral.llama.model import Model
from corral.llama.params import ContextSize
from tests import architectures, tiny
from tests.engine.fake_executor import FakeExecutor, logits_after
from tests.engine.traffic import CONTEXT, Traffic, scarce_resources, text, tight_config

CASES = [(kind, scarce) for kind in tiny.KINDS for scarce in scarce_resources(kind)]
SEEDS = range(8)
CHECKPOINTED = [kind for kind in tiny.KINDS if kind != "dense"]
# Room for rounding, which differs with the batch's shape. The last test shows that a wrong history exceeds it.
TOLERANCE = 0.03


def replies(answered):
    """Yield each choice with its prompt, its options and all its tokens, after checking its lengths."""
    for done in answered:
        prompt, options = done.request.prompts[0], done.request.options
        assert len(done.reply.choices) == options.n
        for choice in done.reply.choices:
            assert len(choice.logprobs) == min(options.max_tokens, CONTEXT - len(prompt))
            assert len(choice.prompt_logprobs) == (0 if options.prompt_logprobs is None else len(prompt))
            yield choice, prompt, options, prompt + [entry.token for entry in choice.logprobs]


def scored(choice, prompt):
    """List the logprob of each scored token, with the number of tokens before it."""
    return [*enumerate(choice.prompt_logprobs[1:], 1), *enumerate(choice.logprobs, len(prompt))]


def features(seed):
    """Return `Traffic` arguments. Four seeds in a row cover each combination of drafts and offloading."""
    return {"drafts": seed % 2 == 1, "ram_bytes": 2**20 if seed % 4 >= 2 else None}


def device(seed):
    """Return a GPU's profile, scaled to the short prompts, for some seeds of each combination of `features`."""
    return replace(SMALL_GPU, min_pass_tokens=6, min_checkpoint_gap=8) if seed % 8 in (3, 4, 5, 6) else CPU


def check_window_cells_at_each_decode(traffic, executor):
    decode = executor.decode

    def checked():
        logits = decode()
        counted_free = traffic.core.scheduler.cache._checkpoints.free_window_cells
        assert counted_free <= executor.window.capacity - len(executor.window.unreclaimable())
        return logits

    executor.decode = checked


def play_on_fake(kind, scarce, seed, vocab, executor_class=FakeExecutor):
    config = replace(tight_config(kind, scarce), device=device(seed))
    traffic = Traffic(executor := executor_class(config, vocab.size), config, vocab, **features(seed))
    if config.sliding_window:
        check_window_cells_at_each_decode(traffic, executor)
    for choice, prompt, options, tokens in replies(traffic.play(seed)):
        sampler = Sampler(options, options.seed, choice.index, vocab.ends)
        for length, entry in scored(choice, prompt):
            logits = logits_after(tokens[:length], vocab.size)
            assert entry == compute_logprob(logits, tokens[length], 2, vocab)
            if length >= len(prompt):
                assert entry.token == sampler.sample_draft(logits, as_tokens(tokens[:length]), len(prompt))
    traffic.apply_kv_ops()
    assert traffic.core.scheduler.cache.used_cells == len(executor.full.cells)
    return traffic


def play_on_library(model, kind, scarce, seed, executor_class=Context):
    config = replace(tight_config(kind, scarce, model.sliding_window), device=device(seed))
    slots = 1 if model.needs_single_sequence else config.slots
    rollback_tokens = config.rollback_tokens if model.can_roll_back else 0
    config = replace(config, slots=slots, can_offload=model.can_offload, rollback_tokens=rollback_tokens)
    shape = context_size_of(config, threads=1)
    with (
        closing(executor_class(model, shape)) as context,
        closing(Context(model, ContextSize(256, 1, 128, 128, 1))) as cold,
    ):
        traffic = Traffic(context, config, model.vocab, **features(seed if config.can_offload else seed % 2))
        for choice, prompt, _, tokens in replies(traffic.play(seed)):
            cold.truncate_kv(0, 0)
            cold.add(0, 0, tokens, outputs=len(tokens))
            logits = cold.decode()
            expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
            for length, entry in scored(choice, prompt):
                for one in (entry, *entry.top):
                    assert one.logprob == pytest.approx(expected[length - 1, one.token], abs=TOLERANCE)
    return traffic


def assert_exercised(runs, scarce):
    usages = [done.reply.usage for traffic in runs for done in traffic.answered]
    assert sum(usage.cached_tokens for usage in usages) > 0
    assert 0 < sum(usage.accepted_tokens for usage in usages) < sum(usage.drafted_tokens for usage in usages)
    config, kv_ops = runs[0].config, [op for traffic in runs for op in traffic.kv_ops]
    if config.rollback_tokens:
        assert sum(traffic.rollbacks for traffic in runs) > 0
    if config.device_checkpoints:
        assert any(isinstance(op, CopyKV) and config.slots <= op.source < config.spare_id for op in kv_ops)
    if config.device_checkpoints and config.checkpoints > config.device_checkpoints:
        assert any(isinstance(op, SaveCheckpoint) and op.slot >= config.slots for op in kv_ops)
    if scarce in ("cells", "window"):
        assert sum(traffic.core.scheduler.num_preemptions for traffic in runs) > 0


@pytest.mark.parametrize(("kind", "scarce"), CASES)
def test_on_the_fake(kind, scarce, vocab):
    assert_exercised([play_on_fake(kind, scarce, seed, vocab) for seed in SEEDS], scarce)


@pytest.mark.parametrize(("kind", "scarce"), CASES)
def test_through_the_library(kind, scarce, loaded):
    assert_exercised([play_on_library(loaded[kind], kind, scarce, seed) for seed in SEEDS], scarce)


@pytest.mark.parametrize("name", architectures.NAMES)
def test_on_each_architecture(name, architecture, placement):
    model = Model(architecture(name), placement=placement)
    kind = "hybrid" if model.is_recurrent else "window" if model.sliding_window else "dense"
    runs = [play_on_library(model, kind, scarce, seed) for scarce, seed in (("outputs", 1), ("cells", 3))]
    assert_exercised(runs, scarce=None)


def reject_a_draft_beside_prefills(model, draft):
    """Return the logprobs of a reply that gets a wrong `draft` in the step in which two chats take a short turn.

    Its recurrent state lies between theirs, so libllama moves it if it computes them in a later pass.
    """
    config = replace(tight_config("hybrid", None), device_checkpoints=0)
    with closing(Context(model, context_size_of(config, threads=1))) as context:
        traffic = Traffic(context, config, model.vocab, drafts=True)
        traffic.proposer.propose = lambda *_: {}
        traffic.ask(text(6, seed=1))
        stream = traffic.submit(text(3), max_tokens=10, temperature=0, ignore_eos=True, logprobs=0)
        traffic.submit(text(6, seed=2), max_tokens=1)
        for _ in range(3):
            traffic.step()
        for seed in (1, 2):
            traffic.submit(text(12, seed), max_tokens=1)
        traffic.proposer.propose = lambda ones, *_: {ones[0].sequence: as_tokens(draft)} if draft else {}
        traffic.step()
        traffic.proposer.propose = lambda *_: {}
        traffic.drain()
    assert traffic.rollbacks == bool(draft)
    return [entry.logprob for entry in traffic.reply(stream).choices[0].logprobs]


def test_a_draft_beside_prefills_is_rolled_back_exactly_because_they_go_first(loaded, monkeypatch):
    model = loaded["hybrid"]
    expected = pytest.approx(reject_a_draft_beside_prefills(model, []), abs=TOLERANCE)
    assert reject_a_draft_beside_prefills(model, text(2)) == expected
    monkeypatch.setattr(scheduler, "longer_than_drafts", lambda _: {})
    with pytest.raises((AssertionError, RuntimeError), match=r"comparison failed|cannot go back"):
        assert reject_a_draft_beside_prefills(model, text(2)) == expected


def forgetful(executor_class):
    """Return a subclass of an executor that skips every restore."""

    class Forgetful(executor_class):
        def restore_state(self, *arguments, **keywords):
            pass

    return Forgetful


@pytest.mark.parametrize("kind", CHECKPOINTED)
def test_skipping_a_restore_fails_on_the_fake(kind, vocab):
    with pytest.raises(AssertionError, match=r"window|recurrent"):
        for seed in SEEDS:
            play_on_fake(kind, "outputs", seed, vocab, forgetful(FakeExecutor))


@pytest.mark.parametrize("kind", CHECKPOINTED)
def test_skipping_a_restore_fails_through_the_library(kind, loaded):
    with pytest.raises(
        (AssertionError, RuntimeError), match=r"comparison failed|llama_decode|cannot go back"
    ):
        for seed in SEEDS:
            play_on_library(loaded[kind], kind, "outputs", seed, forgetful(Context))
