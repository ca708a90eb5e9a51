"""Truncation of prompts that exceed the context length, and how much of the KV cache later turns reuse."""

from dataclasses import replace

import pytest

from corral import ContextOverflowError, InvalidRequestError, Options
from corral.engine.prompt import TokenizedPrompt
from corral.engine.tokens import image_tokens
from corral.engine.truncation import Truncator
from tests.engine.traffic import text

LONG_TEXT = text(3000)
SMALL_CONTEXT = {"max_context_length": 408, "max_tokens": 8, "ignore_eos": True}


def model_input(engine, dense, prompt, **options):
    """Return the tokens that the model was given."""
    reply = engine.complete(dense, prompt, prompt_logprobs=0, **SMALL_CONTEXT | options)
    return [entry.token for entry in reply.choices[0].prompt_logprobs]


def computed(replies):
    return [reply.usage.prompt_tokens - reply.usage.cached_tokens for reply in replies]


def test_nothing_is_cut_unless_that_is_asked_for(engine, dense):
    with pytest.raises(ContextOverflowError, match="--context") as refusal:
        engine.complete(dense, LONG_TEXT)
    assert (refusal.value.tokens, refusal.value.context) == (3000, 2048)
    with pytest.raises(ContextOverflowError, match=r"408 tokens.*max_context_length"):
        engine.complete(dense, LONG_TEXT, truncate=False, **SMALL_CONTEXT)
    with pytest.raises(ContextOverflowError):
        engine.complete(dense, LONG_TEXT, n_keep=-1)
    assert engine.complete(dense, LONG_TEXT[:400], **SMALL_CONTEXT).warning is None
    reply = engine.complete(dense, LONG_TEXT[:401], **SMALL_CONTEXT)
    assert reply.warning == "The prompt was cut from 401 to 201 tokens, for a context of 408."


def test_n_keep_and_memory_stay(engine, dense, vocab):
    prompt = [vocab.bos, *LONG_TEXT[:500]]
    assert model_input(engine, dense, prompt, n_keep=9) == prompt[:10] + prompt[205:]
    memory = [vocab.bos, *vocab.encode("xyz")]
    assert model_input(engine, dense, prompt[:5], memory="xyz") == memory + prompt[1:5]
    assert model_input(engine, dense, prompt, memory="xyz", formulas="koboldcpp") == memory + prompt[-396:]
    assert engine.complete(dense, "abc", memory="xyz", echo=True, max_tokens=0).text == "xyzabc"
    alone = [vocab.bos, *vocab.encode("y" * 398), prompt[-1]]
    assert model_input(engine, dense, prompt, memory="x" * 50 + "y" * 398, formulas="koboldcpp") == alone


def test_a_kobold_reply_gets_its_length_but_leaves_a_fifth(engine, dense):
    usage = engine.complete(
        dense, LONG_TEXT, max_context_length=50, max_length=99, ignore_eos=True, formulas="koboldcpp"
    ).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (10, 40)


@pytest.mark.parametrize("option", [{"n_keep": 20}, {"smart_context": True}], ids=str)
def test_most_turns_of_a_growing_prompt_compute_only_their_new_text(engine, tiny_models, option):
    whole = text(2000, seed=str(option))
    replies = [
        engine.complete(tiny_models["dense"], whole[: 420 + 20 * turn], **SMALL_CONTEXT | option)
        for turn in range(20)
    ]
    assert all(200 <= reply.usage.prompt_tokens <= 400 and reply.warning for reply in replies)
    assert sum(count > 20 for count in computed(replies)) <= 3


def test_smart_context_keeps_the_cache_when_the_client_drops_text(engine, dense):
    memory, whole = text(30, seed=7), text(2000, seed=8)
    prompts = [memory + whole[20 * turn : 20 * turn + 350] for turn in range(20)]
    smart = [engine.complete(dense, prompt, smart_context=True, **SMALL_CONTEXT) for prompt in prompts]
    assert (smart[0].warning, sum(count > 20 for count in computed(smart))) == (None, 4)
    given = model_input(engine, dense, prompts[-1], smart_context=True)
    assert given == memory + prompts[-1][30 - len(given) :]
    assert min(computed(engine.complete(dense, prompt, **SMALL_CONTEXT) for prompt in prompts[1:4])) > 300


def test_a_conversation_loses_whole_turns_and_keeps_its_system_message(engine, dense):
    messages, replies = [{"role": "system", "content": "RULES"}], []
    for turn in range(20):
        messages.append({"role": "user", "content": f"Q{turn}"})
        replies.append(engine.chat(dense, messages, echo=True, **SMALL_CONTEXT))
        messages.append({"role": "assistant", "content": f"A{turn}"})
    assert replies[-1].text.startswith("<|im_start|>system\nRULES<|im_end|>\n<|im_start|>user\nQ8<")
    assert "Q19" in replies[-1].text
    assert replies[-1].warning
    assert sum(count > 40 for count in computed(replies[1:])) <= 2
    with pytest.raises(ContextOverflowError):
        engine.chat(dense, "x" * 500, **SMALL_CONTEXT)
    with pytest.raises(ContextOverflowError):
        engine.chat(dense, messages * 5, n_keep=-1, max_tokens=1)
    with pytest.raises(InvalidRequestError, match="memory is for raw prompts"):
        engine.chat(dense, "x", memory="y")


def test_an_image_is_kept_or_dropped_whole(vocab):
    first, second, third = (image_tokens(name, 30, 30) for name in (b"a", b"b", b"c"))
    prompt = TokenizedPrompt([*first, *second, *third, *LONG_TEXT[:20]], images={0: "a", 30: "b", 60: "c"})
    truncator = Truncator(Options(n_keep=5, max_tokens=1), vocab, 86, None)
    tail = [*third, *LONG_TEXT[:20]]
    assert truncator.truncate_raw(prompt) == replace(
        prompt, tokens=[*first, *tail], images={0: "a", 30: "c"}, kept_ends=(first, tail)
    )


def test_memory_goes_first_where_the_bos_token_is_part_of_the_text(vocab, monkeypatch):
    monkeypatch.setattr(vocab, "adds_bos", False)
    truncator, memory = Truncator(Options(memory="xy"), vocab, 100, None), vocab.encode("xy")
    assert truncator.add_memory(TokenizedPrompt([vocab.bos, 9])).tokens == [*memory, vocab.bos, 9]
    assert truncator.add_memory(TokenizedPrompt([vocab.bos])).tokens == [vocab.bos, *memory]
