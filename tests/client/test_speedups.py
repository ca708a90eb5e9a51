"""Structured output, draft models and the prefix cache on disk, as a Python user meets them."""

import asyncio
import datetime
from typing import Literal

import pytest
from pydantic import BaseModel, Field, field_validator

import corral
from tests import tiny

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
STORY = "once upon a time " * 40


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    born: datetime.date


class Owner(BaseModel):
    name: str = Field(max_length=8)
    pets: list[Pet] = Field(min_length=1, max_length=2)


def test_a_class_in_gives_an_instance_out(engine, smol):
    question = "Ada has a cat, born on 2020-05-17."
    owner = engine.extract(smol, question, Owner, temperature=0)
    assert owner.pets[0] == Pet(kind="cat", born=datetime.date(2020, 5, 17))

    async def main():
        async with corral.AsyncEngine(context=512) as engine:
            return await engine.extract(smol, question, Owner, temperature=0)

    assert isinstance(asyncio.run(main()), Owner)


def test_a_reply_that_is_no_instance_is_an_error_that_keeps_the_text(engine, dense):
    class Picky(BaseModel):
        kind: Literal["cat"]

        @field_validator("kind")
        @classmethod
        def refuse(cls, _):
            raise ValueError("no cats")

    with pytest.raises(corral.ExtractionError, match="no cats") as refusal:
        engine.extract(dense, "a", Picky)
    assert refusal.value.text == '{"kind": "cat"}'
    with pytest.raises(corral.ExtractionError, match="ran out of tokens"):
        engine.extract(dense, "a", Owner, max_tokens=3)
    with pytest.raises(corral.InvalidRequestError, match="needs a type"):
        engine.extract(dense, "a", {"type": "object"})


def cached_in_a_new_engine(model, home, **settings):
    with corral.Engine(home=home, **settings) as engine:
        reply = engine.chat(model, STORY, **GREEDY)
    return reply.usage.cached_tokens, reply.usage.prompt_tokens, reply.text


@pytest.mark.parametrize("kind", list(tiny.KINDS))
def test_the_cache_survives_an_unload(tiny_models, kind, tmp_path):
    _, length, cold = cached_in_a_new_engine(tiny_models[kind], tmp_path)
    assert cached_in_a_new_engine(tiny_models[kind], tmp_path) == (length - 1, length, cold)


def test_changed_weights_at_the_same_path_are_a_miss(tmp_path):
    for seed in range(2):
        assert cached_in_a_new_engine(tiny.write(tmp_path / "model.gguf", seed=seed), tmp_path)[0] == 0


def test_offloading_to_disk_can_be_turned_off(dense, tmp_path):
    assert [cached_in_a_new_engine(dense, tmp_path, cache_disk=0)[0] for _ in range(2)] == [0, 0]
    assert not list(tmp_path.iterdir())


def test_a_cache_that_cannot_be_written_is_a_log_line(dense, tmp_path, caplog):
    (tmp_path / "cache").write_text("in the way")
    assert [cached_in_a_new_engine(dense, tmp_path)[0] for _ in range(2)] == [0, 0]
    assert "cannot be written" in caplog.text


def test_a_draft_model_changes_no_reply(tiny_models, dense):
    def reply(**settings):
        with corral.Engine(threads=1, cache_disk=0, **settings) as engine:
            return engine.chat(dense, "hi", seed=1, max_tokens=60, ignore_eos=True).text

    assert reply(draft_model=tiny_models["hybrid"]) == reply(drafts=False)


def test_a_draft_model_needs_the_same_vocabulary(dense, smol):
    with (
        corral.Engine(draft_model=dense) as engine,
        pytest.raises(corral.ModelError, match="same vocabulary"),
    ):
        engine.load(smol)


def test_drafts_can_be_turned_off(dense):
    with corral.Engine(drafts=False) as engine:
        replies = [engine.chat(dense, "hi", **GREEDY | {"max_tokens": 200}) for _ in range(2)]
    assert replies[1].usage.drafted_tokens == 0
