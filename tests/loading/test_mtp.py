"""Which heads for multi-token prediction are loaded, and the memory that they take."""

import pytest

from corral.backends.llamacpp import Loader
from corral.backends.llamacpp.memory import Budget
from corral.config.load_spec import LoadSpec
from corral.config.model import Settings
from corral.core.errors import ModelError
from corral.engine.spec_decode.mtp import MTPDrafter
from corral.llama import mtp_context
from corral.llama.mtp_head import UnallocatedHead
from tests import architectures
from tests.loading.conftest import PLENTY
from tests.loading.steps import generate, usage

LEFT_OUT = "runs without its MTP head"


@pytest.fixture
def loader(tmp_path):
    def loader(model, *head, draft=None, ceiling=PLENTY, **settings):
        settings = Settings.from_keywords(
            {"context": 256, "accelerator": "cpu", "batch_tokens": 32} | settings
        )
        return Loader(LoadSpec([model], "chat", draft, tmp_path / "cache", settings, mtp_head=head), ceiling)

    return loader


@pytest.fixture
def drafts(monkeypatch):
    """A function that loads a model, has it reply, and returns whether its head drafted. Such drafts cost no time."""
    asked, draft = [], MTPDrafter.draft
    monkeypatch.setattr(MTPDrafter, "step_seconds", lambda *_: 0)
    monkeypatch.setattr(MTPDrafter, "draft", lambda *arguments: asked.append(draft(*arguments)) or asked[-1])

    def drafts(loader, budget_bytes=PLENTY):
        asked.clear()
        backend = loader.load(1, budget_bytes)
        backend._core._runner.costs.seconds = lambda _: 1
        assert usage(backend, generate("hello")).completion_tokens == 4
        return any(tokens for step in asked for tokens in step.values())

    return drafts


@pytest.fixture(scope="module")
def beside(tmp_path_factory):
    """The paths of a model, and of its head."""
    return architectures.write_with_side_head(tmp_path_factory.mktemp("beside"), "qwen35")


def test_a_head_drafts_unless_a_setting_says_otherwise(loader, drafts, architecture, beside, dense, caplog):
    model = architecture("qwen35+mtp")
    assert drafts(loader(model)) and drafts(loader(*beside))
    for off in (loader(model, mtp=False), loader(*beside, drafts=False), loader(model, draft=dense)):
        assert not off.planner.plan(Budget(PLENTY, {})).has_mtp_head
    assert not drafts(loader(beside[0]))
    assert LEFT_OUT not in caplog.text


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("qwen4exp", {}, "cannot run the heads of qwen4exp"),
        ("glm4moe", {"block_count": 4, "nextn_predict_layers": 2}, "It has 2 blocks"),
        ("glm4moe", {"leading_dense_block_count": 3}, "lacks the tensor blk.2.ffn_gate_inp"),
        ("deepseek2", {"attention.q_lora_rank": 0}, "lacks the tensor blk.2.attn_q_a"),
        (
            "deepseek2",
            {"attention.temperature_scale": 0.1, "attention.temperature_length": 64},
            "temperature",
        ),
    ],
)
def test_a_head_that_cannot_run_is_left_out(loader, drafts, tmp_path, caplog, name, changes, reason):
    assert not drafts(loader(architectures.write(tmp_path / "model.gguf", f"{name}+mtp", changes)))
    assert caplog.text.count(LEFT_OUT) == 1 and reason in caplog.text


def test_a_file_beside_the_model_that_does_not_suit_it_is_left_out(
    loader, drafts, beside, dense, tmp_path, caplog
):
    model, head = beside
    (cut := tmp_path / "cut.gguf").write_bytes(head.read_bytes()[:-100_000])
    incomplete = architectures.write(
        tmp_path / "incomplete.gguf", "qwen35+mtp", keep=lambda tensor: "blk.2.nextn.hnorm" not in tensor
    )
    cases = {"another model": (dense, head), "file bounds": (model, cut), "nextn.hnorm": (model, incomplete)}
    for reason, files in cases.items():
        caplog.clear()
        assert not drafts(loader(*files))
        assert LEFT_OUT in caplog.text and reason in caplog.text


def test_a_model_that_is_split_by_tensors_has_no_head(loader, drafts, beside, caplog):
    assert not drafts(loader(*beside, split_mode="tensor"))
    assert LEFT_OUT in caplog.text


def test_a_head_that_fails_at_the_load_is_left_out(loader, drafts, beside, monkeypatch, caplog):
    monkeypatch.setattr(mtp_context._HeadContext, "run", lambda *_: False)
    assert not drafts(loader(*beside))
    assert LEFT_OUT in caplog.text


def test_a_plan_that_leaves_its_head_out_keeps_no_rollback_for_it(loader, beside, monkeypatch):
    def refuse(*_):
        raise ModelError("It cannot be laid out.")

    # In this much RAM, only drafts in every step are worth the slots that rollback costs.
    ready, headless = loader(*beside, ceiling=2**26), loader(beside[0], ceiling=2**26)
    budget = Budget(PLENTY, {})
    plain = headless.planner.plan(budget).sizes
    assert ready.planner.plan(budget).sizes.rollback_tokens > plain.rollback_tokens
    assert ready.planner.plan(budget, with_head=False).sizes == plain
    monkeypatch.setattr(UnallocatedHead, "memory_use", refuse)
    assert ready.planner.plan(budget).sizes == plain


def test_a_head_takes_spare_memory_and_never_the_context(loader, drafts, beside, caplog):
    with_head, without = (
        loader(*beside, context=4096, cache_ram=0),
        loader(beside[0], context=4096, cache_ram=0),
    )
    wanted = with_head.wanted.memory
    assert wanted.weights - without.wanted.memory.weights == pytest.approx(beside[1].stat().st_size, rel=0.01)
    squeezed = with_head.planner.plan(Budget(wanted.total - 1, {}))
    assert (
        squeezed.has_mtp_head and squeezed.estimate.total < wanted.total and squeezed.context_length == 4096
    )
    assert not drafts(with_head, with_head.least_bytes)
    assert "No memory is left for it" in caplog.text
