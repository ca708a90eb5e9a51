"""Through a real model, Corral's CPU kernels are no further from transformers in F32 than ggml's are."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers

from tests.kernels import logits_of

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNKS = [256, 1, 1, 5, 37]


@pytest.fixture(scope="module")
def reference():
    """A text's tokens, and transformers' logprobs after each."""
    tokens = transformers.AutoTokenizer.from_pretrained(REPOSITORY)(topics["class"]).input_ids[: sum(CHUNKS)]
    model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    with torch.no_grad():
        return tokens, model(torch.tensor([tokens])).logits[0].log_softmax(-1)


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
def test_the_divergence_is_no_more_than_ggmls(smol, reference, cache_type):
    tokens, expected = reference

    def divergence(kernels):
        settings = {"cpu_kernels": kernels, "cache_type_k": cache_type, "cache_type_v": cache_type}
        logprobs = torch.tensor(logits_of(smol, CHUNKS, tokens, **settings)[0]).log_softmax(-1)
        return float((expected.exp() * (expected - logprobs)).sum(-1).mean())

    ours, theirs = divergence("corral"), divergence("ggml")
    print(f"The mean KL divergence is {ours:.4f}, and {theirs:.4f} with ggml's kernels.")
    assert ours <= theirs
