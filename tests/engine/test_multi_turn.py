"""What each turn of a long conversation or story computes, with checkpoints and with context shift."""

from dataclasses import replace

import pytest

from corral.backends.llamacpp.kv_sizes import context_size_of
from corral.engine.kv_cache.ops import CopyKV, RestoreCheckpoint
from corral.engine.sampling.logprobs import compute_logprob
from corral.llama.context import Context
from corral.llama.model import Model
from tests import tiny
from tests.engine import traffic as traffic_module
from tests.engine.fake_executor import logits_after
from tests.engine.test_reuse_is_exact import TOLERANCE, features, replies, scored
from tests.engine.traffic import Traffic, text, tight_config

SHIFTING = {"context_shift": True}
QUESTION = [*text(10), tiny.IM_END, *text(30, seed=1), tiny.IM_END]
OPENING = text(2, seed=2)


@pytest.fixture
def open_traffic(monkeypatch):
    """A function that returns a `Traffic` on llama.cpp itself, with room for long prompts."""
    monkeypatch.setattr(traffic_module, "CONTEXT", 2048)
    contexts = []

    def open_traffic(model, kind, changes, **features):
        config = replace(tight_config(kind, None), cells=4096, checkpoint_interval=2048, **changes)
        shape = context_size_of(config, threads=1)
        contexts.append(Context(model, shape))
        return Traffic(contexts[-1], config, model.vocab, **features)

    yield open_traffic
    for context in contexts:
        context.close()


def turn(traffic, history, last_user_boundary, reply_tokens=2):
    """Run one chat turn, and return how many tokens of its prompt were cached."""
    reply = traffic.ask(
        history + OPENING,
        last_user_boundary=last_user_boundary,
        history_length=len(history),
        max_tokens=reply_tokens,
    )
    return reply.usage.cached_tokens


def tool_loop(traffic, turns, reply_tokens=2, between=lambda: None):
    """Assert that each turn resumes after the last one's history, and a new user message after the last one."""
    history = QUESTION
    turn(traffic, history, len(QUESTION))
    for index in range(turns):
        between()
        # The template writes the reply differently from its very opening.
        longer = [*history, tiny.MARKER, *text(5, seed=index), tiny.IM_END]
        assert turn(traffic, longer, len(QUESTION), reply_tokens) == len(history)
        history = longer
    between()
    without_reasoning = [*QUESTION, *text(50, seed=4), tiny.IM_END]
    assert turn(traffic, without_reasoning, len(without_reasoning)) == len(QUESTION)


@pytest.mark.parametrize("kind", ["window", "hybrid"])
class TestAToolLoopKeepsTheCheckpointsOfItsUserMessageAndLastTurn:
    def test_for_200_turns(self, kind, loaded, open_traffic):
        tool_loop(open_traffic(loaded[kind], kind, {"checkpoints": 4}), 200)

    def test_where_each_turn_leaves_a_slot_behind(self, kind, loaded, open_traffic):
        tool_loop(open_traffic(loaded[kind], kind, {"checkpoints": 4}), 20, reply_tokens=20)

    def test_when_offloaded(self, kind, loaded, open_traffic):
        traffic = open_traffic(loaded[kind], kind, {"checkpoints": 4}, ram_bytes=2**24)
        tool_loop(traffic, 20, between=traffic.evict)

    def test_beside_a_long_history_with_many_checkpoints(self, kind, loaded, open_traffic):
        traffic = open_traffic(loaded[kind], kind, {"checkpoints": 12})

        def another():
            traffic.submit(text(300, seed=len(traffic.requests)), max_tokens=1)
            next(iter(traffic.core.scheduler.waiting)).chunk_boundaries |= set(range(20, 300, 20))
            traffic.drain()

        tool_loop(traffic, 2, between=another)


def test_forks_that_outgrow_a_shared_window_fill_its_cache_and_no_more(tmp_path, open_traffic):
    """libllama pads the windows' cache to 256 cells, so only with these sizes has it no more than are counted."""
    model = Model(tiny.write(tmp_path / "model.gguf", "window", metadata={"attention.sliding_window": 128}))
    sizes = {"sliding_window": 128, "slots": 4, "device_checkpoints": 3, "token_budget": 256}
    sizes["sliding_window_cells"] = 8 * 128 + 256
    traffic = open_traffic(model, "window", sizes)
    cold = open_traffic(model, "window", sizes)
    stems = [[*text(200, seed), tiny.IM_END] for seed in range(2)]
    prompts = [stem + text(100, seed) for stem in stems for seed in (2, 3)]
    options = {"temperature": 0, "ignore_eos": True, "max_tokens": 1, "logprobs": 0}
    for prompt in prompts:
        traffic.ask(prompt)
    # All four slots then grow at once, past the cells that they share in pairs.
    prompts = [prompt + text(90, seed=4) for prompt in prompts]
    requests = [traffic.submit(prompt, **options) for prompt in prompts]
    traffic.drain()
    assert any(isinstance(op, CopyKV) and op.target == traffic.config.spare_id for op in traffic.kv_ops)
    assert not any(isinstance(op, RestoreCheckpoint) for op in traffic.kv_ops)
    for prompt, request in zip(prompts, requests, strict=True):
        reply, expected = traffic.reply(request), cold.ask(prompt, deterministic=True, **options)
        assert reply.usage.cached_tokens == 301
        [entry], [expected_entry] = reply.choices[0].logprobs, expected.choices[0].logprobs
        assert entry.logprob == pytest.approx(expected_entry.logprob, abs=TOLERANCE)


@pytest.mark.parametrize(("replies_too", "stored"), [(True, 60 + 29), (False, 60)])
def test_replies_are_offloaded_only_if_wanted(replies_too, stored, start, kind):
    traffic, _ = start(kind, changes={"cache_replies": replies_too}, ram_bytes=2**22)
    reply = traffic.ask(text(60), max_tokens=30, logprobs=0)
    traffic.evict()
    again = traffic.ask(text(60) + [entry.token for entry in reply.choices[0].logprobs] + text(5))
    # A model with checkpoints has none after the prompt's last token.
    assert again.usage.cached_tokens == (stored if kind == "dense" or replies_too else stored - 1)


def tell_story(traffic, turns, replacement=()):
    """Yield each prompt and reply of a client that keeps its first 10 tokens and truncates the story itself."""
    opening, story = text(10), text(90, seed=1)
    for index in range(turns):
        prompt = [*opening, *[token + index % 2 for token in replacement], *story[len(replacement) - 90 :]]
        reply = traffic.ask(prompt, max_tokens=6, logprobs=0)
        yield prompt, reply
        story += [entry.token for entry in reply.choices[0].logprobs] + text(5, seed=index + 2)


def test_a_truncated_story_computes_only_its_new_text(start):
    traffic, executor = start(changes=SHIFTING)
    _, *later = tell_story(traffic, 21)
    assert [reply.usage.cached_tokens for _, reply in later] == [100 - 5 - 1] * 20
    assert executor.num_computed_tokens == 100 + 5 + 20 * (6 + 5)


def test_without_the_setting_nothing_is_shifted(start):
    _, (_, second) = tell_story(start()[0], 2)
    assert second.usage.cached_tokens == 10


@pytest.mark.parametrize("replacement", [[], [30, 40]], ids=["between tokens", "inside a word"])
def test_shifted_cells_have_the_right_positions(replacement, tmp_path, monkeypatch, open_traffic):
    """In a model of one layer a cell depends on nothing before it, so there a shift is exact."""
    monkeypatch.setitem(tiny.KINDS, "shallow", ("llama", [tiny.ATTENTION | tiny.MLP], {"block_count": 1}))
    model = Model(tiny.write(tmp_path / "shallow.gguf", "shallow"))
    shifting, exact = open_traffic(model, "dense", SHIFTING), open_traffic(model, "dense", {})
    for index, (prompt, reply) in enumerate(tell_story(shifting, 21, replacement)):
        assert reply.usage.cached_tokens == (94 - len(replacement) if index else 0)
        expected = exact.ask(prompt, logprobs=0).choices[0].logprobs[0]
        assert reply.choices[0].logprobs[0].logprob == pytest.approx(expected.logprob, abs=TOLERANCE)


def test_shifted_cells_are_neither_shared_nor_offloaded(start):
    traffic, _ = start(changes=SHIFTING, ram_bytes=2**22)
    _, (prompt, _) = tell_story(traffic, 2)
    taker, other = traffic.submit(prompt, max_tokens=3), traffic.submit(prompt, max_tokens=3)
    traffic.step()
    traffic.core.cancel(other)
    assert [sequence.num_cached_tokens for sequence in traffic.core.scheduler.running] == [99]
    traffic.core.cancel(taker)
    traffic.evict()
    assert traffic.ask(prompt).usage.cached_tokens < 32


def test_cells_that_a_running_request_holds_are_not_moved(start):
    traffic, _ = start(changes=SHIFTING)
    traffic.ask(text(70) + text(20, seed=1))
    traffic.submit(text(70) + text(5, seed=2), max_tokens=40, ignore_eos=True)
    traffic.step()
    assert traffic.ask(text(10) + text(70)[20:] + text(20, seed=1)).usage.cached_tokens == 10


def test_a_passage_in_common_does_not_take_over_another_story(start):
    traffic, _ = start(changes=SHIFTING)
    traffic.ask(text(115))
    assert traffic.ask(text(115)[5:45] + text(20, seed=1)).usage.cached_tokens == 0


@pytest.mark.parametrize("scarce", ["cells", "slots", "outputs"])
def test_random_traffic_never_moves_a_cell_of_another(scarce, start, vocab):
    """The fake takes the span out of each cell's history, so there the replies stay exact."""
    shifts = 0
    for seed in range(4):
        traffic, executor = start("dense", scarce, SHIFTING, **features(seed))
        for choice, prompt, _, tokens in replies(traffic.play(seed)):
            for length, entry in scored(choice, prompt):
                assert entry == compute_logprob(
                    logits_after(tokens[:length], vocab.size), tokens[length], 2, vocab
                )
        shifts += executor.shifts
    assert shifts
