"""/v1/completions, through OpenAI's own client."""

import pytest
import torch
from transformers import AutoModelForCausalLM


def complete(client, prompt, model="dense", **options):
    options = {"temperature": 0, "max_tokens": 6, "extra_body": {"ignore_eos": True}} | options
    return client.completions.create(model=model, prompt=prompt, **options)


def test_choices_come_prompt_by_prompt_streamed_or_whole(client):
    alone = [complete(client, prompt, echo=True).choices[0].text for prompt in ("abc", "wxyz")]
    assert [alone[0][:3], alone[1][:4]] == ["abc", "wxyz"]
    expected = {0: alone[0], 1: alone[0], 2: alone[1], 3: alone[1]}
    reply = complete(client, ["abc", "wxyz"], n=2, echo=True)
    assert {choice.index: choice.text for choice in reply.choices} == expected
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4 + 5, 24)
    streamed = dict.fromkeys(expected, "")
    for chunk in complete(client, ["abc", "wxyz"], n=2, echo=True, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_a_prompt_may_be_token_ids(client, engine, dense):
    tokens = engine.tokenize(dense, "abc", add_special=True)
    texts = {complete(client, prompt).choices[0].text for prompt in ("abc", tokens, [tokens])}
    assert len(texts) == 1


def test_prompt_logprobs_agree_with_transformers_even_when_the_prompt_is_cached(client, engine, smol):
    prompt = "The quick brown fox jumps over the lazy dog. " * 15
    complete(client, prompt, "smol", max_tokens=1)
    reply = complete(client, prompt, "smol", echo=True, logprobs=1, max_tokens=0)
    tokens = torch.tensor(engine.tokenize(smol, prompt))
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    with torch.no_grad():
        expected = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    logprobs = reply.choices[0].logprobs
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (prompt, 0)
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    # The reference is F32, and ours is Q8_0.
    assert (torch.tensor(logprobs.token_logprobs[1:]) - expected).abs().mean() < 0.03
    assert all(prompt.startswith(t, at) for t, at in zip(logprobs.tokens, logprobs.text_offset, strict=True))


def test_prompt_logprobs_in_the_shape_of_vllm(client):
    reply = complete(client, [7, 300, 301], extra_body={"prompt_logprobs": 2})
    first, second, third = reply.choices[0].prompt_logprobs
    assert first is None
    assert "301" in third
    assert {1, 2} <= {entry["rank"] for entry in second.values()}
    assert second["300"]["logprob"] == pytest.approx(
        complete(client, [7, 300], echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.token_logprobs[1],
        abs=0.01,
    )
