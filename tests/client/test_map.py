"""`map`, `extract` of any type, and NumPy's values as arguments."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import pytest
from pydantic import AfterValidator, BaseModel, Field

import corral
from corral.client import tasks

GREEDY = {"temperature": 0, "max_tokens": 4}


@dataclass
class Pet:
    kind: Annotated[Literal["cat"], Field(description="The species.")]


def test_replies_come_in_order(engine, dense):
    prompts = ["a " * length for length in range(60, 0, -1)]
    lengths = [len(engine.tokenize(dense, [{"role": "user", "content": prompt}])) for prompt in prompts]
    for given in (prompts, np.array(prompts), pd.Series(prompts, index=range(60, 0, -1))):
        assert [reply.usage.prompt_tokens for reply in engine.map(dense, given, **GREEDY)] == lengths


def test_a_bad_row_has_its_error_in_place(engine, dense):
    async def on_event_loop(*arguments):
        async with corral.AsyncEngine(context=512, threads=1) as engine:
            return await engine.map(*arguments)

    for run in (engine.map, lambda *arguments: asyncio.run(on_event_loop(*arguments))):
        with pytest.warns(match="1 of 3 rows failed.* Row 1: messages must be text"):
            first, missing, last = run(dense, pd.Series(["a", None, "b"]), Pet)
        assert first == last == Pet("cat") and isinstance(missing, corral.InvalidRequestError)


def test_a_validator_that_raises_does_not_lose_the_other_rows(engine, dense):
    names = ["Tom"]
    kind = Annotated[Literal["cat"], AfterValidator(lambda _: names.pop())]
    with pytest.warns(match="1 of 2 rows failed.*IndexError"):
        assert "Tom" in engine.map(dense, ["a", "b"], kind)


def test_a_series_that_a_tool_returns_keeps_its_index():
    result = corral.ToolCall("1", "f", "{}").result(pd.Series({"Oslo": 3, "Rome": 9}))
    assert result["content"] == '{"Oslo":3,"Rome":9}'


def test_what_is_wrong_for_every_row_is_raised(engine, dense):
    with pytest.raises(corral.InvalidRequestError, match="one column, not a DataFrame"):
        engine.map(dense, pd.DataFrame({"text": ["a"]}))
    with pytest.raises(corral.InvalidRequestError, match="temprature"):
        engine.map(dense, ["a"], temprature=0)
    with pytest.raises(corral.InvalidRequestError, match="keep_alive"):
        engine.map(dense, ["a"], keep_alive="soon")
    with pytest.raises(corral.ModelNotFoundError):
        engine.map("absent.gguf", ["a"])


def test_progress_shows_in_a_notebook_and_not_in_a_log(engine, dense, capsys, monkeypatch):
    engine.map(dense, ["a", "b"], **GREEDY)
    assert capsys.readouterr().err == ""
    shell = type("ZMQInteractiveShell", (), {})  # Rich knows a notebook by this name.
    monkeypatch.setattr("builtins.get_ipython", shell, raising=False)
    engine.map(dense, ["a", "b"], **GREEDY)
    assert capsys.readouterr().err.endswith("\r2/2 rows, 0 failed\n")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (Literal["cat"], "cat"),
        (Pet, Pet("cat")),
        (Annotated[list[Pet], Field(min_length=2, max_length=2)], [Pet("cat")] * 2),
        (Annotated[int, Field(ge=7, le=7)], 7),
    ],
)
def test_extract_takes_any_type(engine, dense, kind, expected):
    assert engine.extract(dense, "a", kind) == expected


def test_the_model_is_shown_the_descriptions():
    class Owner(BaseModel):
        """Who keeps pets."""

        age: int = Field(description="In years.")
        pets: list[Pet]

    def prompt(kind):
        return tasks.extract(kind, {}).request("Ada").prompts[0].messages[0]["content"]

    assert prompt(Owner) == "Answer in JSON.\nWho keeps pets.\n- age: In years.\n- kind: The species.\n\nAda"
    assert prompt(list[int]) == "Ada"


def test_numpy_values_work_as_python_values_do(engine, dense):
    options = {"seed": 7, "temperature": 0.5, "max_tokens": 6, "stop": ["zz"], "ignore_eos": True}
    arrays = {name: np.array(value)[()] for name, value in options.items()}
    expected = engine.chat(dense, "a", logit_bias={70: 1.0}, **options).text
    bias, message = {np.int64(70): np.float32(1)}, {"role": "user", "content": np.str_("a")}
    assert (
        engine.chat(np.str_(dense), [message], logit_bias=bias, keep_alive=np.int64(-1), **arrays).text
        == expected
    )
    tokens = engine.tokenize(dense, np.str_("a cat"), add_special=np.True_)
    assert engine.detokenize(dense, [*np.array(tokens)]) == engine.detokenize(dense, tokens)
    assert len(engine.complete(dense, [np.array(tokens)] * 2, **arrays).choices) == 2
    result = corral.ToolCall("1", "f", "{}").result({"mean": np.float32(0.5), "all": np.arange(2)})
    assert result["content"] == '{"mean":0.5,"all":[0,1]}'


def test_the_keywords_of_llama_cpp_python_work(dense):
    with corral.Engine(n_ctx=np.int64(128), n_threads=1, n_batch=32, n_gpu_layers=-1) as engine:
        facts = engine.load(dense)
    assert (facts.context, facts.threads) == (128, 1)
    assert corral.Settings(n_batch=32, n_ctx=0) == corral.Settings(batch_tokens=32, context=None)
