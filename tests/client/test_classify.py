"""`classify` gives each label its whole probability, and computes each text once."""

import asyncio
import json
from typing import Literal

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

import corral
from corral.client import tasks
from corral.core.requests import Render
from tests import tiny
from tests.catalog.checkpoints import byte_level_tokenizer, save_checkpoint

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
LABELS = ["fox", "fox den", "fox cub", "dog", "zebra crossing"]


def expected_probabilities(logprob_of):
    """Normalize the labels' probabilities, after taking from "fox" the two labels that go on from it."""
    whole = np.exp([logprob_of(label) for label in LABELS])
    whole[0] -= whole[1] + whole[2]
    return whole / whole.sum()


def log_probabilities(result):
    return np.log([*result.probabilities.values()])


def conversation(text):
    return tasks.classify(LABELS, None).request(text).prompts[0].messages[:-1]


def test_the_probabilities_are_those_of_transformers(engine, tmp_path):
    folder = save_checkpoint(tmp_path / "tiny", tokenizer=byte_level_tokenizer())
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = "The quick brown fox"
    prompt = tokenizer.apply_chat_template(conversation(text), tokenize=False, add_generation_prompt=True)

    def logprob_of(label):
        ids = torch.tensor(tokenizer(prompt + label).input_ids)
        with torch.no_grad():
            logprobs = model(ids[None]).logits[0, :-1].double().log_softmax(-1)
        return logprobs.gather(1, ids[1:, None])[len(tokenizer(prompt).input_ids) - 1 :].sum().item()

    (result,) = engine.classify(f"{folder}:F16", [text], LABELS)
    expected = expected_probabilities(logprob_of)
    assert log_probabilities(result) == pytest.approx(np.log(expected), abs=0.05)
    assert (result.label, sum(result.probabilities.values())) == (LABELS[expected.argmax()], pytest.approx(1))


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_each_text_is_computed_once_and_scores_as_in_a_cold_run(engine, tiny_models, kind):
    model = tiny_models[kind]
    # They all part at one token. A checkpointed model computes the prefix again for each earlier fork that it meets.
    texts = [f"{letter} " + "the cat sat " * 6 for letter in "ABCDEFGHIJKLMNOPQRST"]
    results = engine.classify(model, texts, LABELS)

    def prompt(text, label):
        return engine.tokenize(model, [*conversation(text), {"role": "assistant", "content": label}])

    def logprob_of(label):
        scored = engine.complete(model, prompt(texts[-1], label), max_tokens=0, prompt_logprobs=0)
        return sum(entry.logprob for entry in scored.choices[0].prompt_logprobs[stem:])

    stem = len(engine.tokenize(model, conversation(texts[-1])))
    assert log_probabilities(results[-1]) == pytest.approx(
        np.log(expected_probabilities(logprob_of)), abs=0.1
    )
    endings = sum(len(prompt(texts[-1], label)) - stem - 1 for label in LABELS[1:])
    # This includes the template's end, and a checkpoint's lag.
    own = stem - len(engine.tokenize(model, conversation(""))) + 32
    computed = sorted(result.usage.prompt_tokens - result.usage.cached_tokens for result in results)
    assert computed[-1] <= stem + endings and computed[-3] <= own + endings
    assert {result.usage.completion_tokens for result in results} == {0}


def test_a_bad_text_does_not_lose_the_others(dense):
    async def main():
        async with corral.AsyncEngine(context=256, threads=1) as engine:
            return await engine.classify(dense, ["a", float("nan"), "b " * 999, "c"], np.array(["yes", "no"]))

    with pytest.warns(match="2 of 4 rows failed.* Row 1: A text must be a string"):
        kinds = [type(result) for result in asyncio.run(main())]
    errors = [corral.InvalidRequestError, corral.ContextOverflowError]
    assert kinds == [corral.Classification, *errors, corral.Classification]


@pytest.mark.parametrize("labels", ["yes,no", ["yes"], ["yes", " "], ["yes", "no", "yes"], [0, 1]])
def test_wrong_labels_are_refused(engine, dense, labels):
    with pytest.raises(corral.InvalidRequestError, match="label"):
        engine.classify(dense, ["a"], labels)


@pytest.mark.parametrize(
    ("name", "before_label"),
    [
        ("Qwen3.5-4B", "</think>"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "</think>"),
        ("openai-gpt-oss-120b", "final<|message|>"),
        ("google-gemma-2-2b-it", "<start_of_turn>model"),
    ],
)
def test_a_label_is_scored_as_the_answer_and_not_as_reasoning(engine, dense, upstream, name, before_label):
    chat = tasks.classify(LABELS, None).request("a").prompts[0]
    chat = replace(chat, template=(upstream / f"{name}.jinja").read_text(encoding="utf-8"))
    text = engine.run(dense, Render(chat))[0].text
    assert "fox den" in text and text.removesuffix("fox").rstrip().endswith(before_label)


def test_a_model_files_tools_and_constraint_reach_neither_labels_nor_an_extraction(engine, dense, tmp_path):
    options = {"tools": [{"name": "look"}], "tool_choice": "required", "regex": "abc", "n": 2}
    options |= {"echo": True, "reply_prefix": "So", "continue_final_message": False}
    (file := tmp_path / "opinionated.yaml").write_text(json.dumps({"model": str(dense), **options}))
    (scored,), (plain,) = (engine.classify(model, ["Hi"], ["red", "blue"]) for model in (file, dense))
    assert scored.probabilities == pytest.approx(plain.probabilities, abs=0.01)
    assert engine.extract(file, "Hi", Literal["a"], temperature=0) == "a"
