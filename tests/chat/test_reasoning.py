"""A template is told to reason, how much, or not at all, in its own terms, and its model's reasoning is parsed."""

import pytest

from corral.chat.template import ChatTemplate
from corral.chat.template_caps import TemplateCaps
from corral.config.chat import ChatOptions
from tests.chat.replies import make_parser, parse, random_reply, smallest_pieces

EFFORTS = ["none", None, "minimal", "low", "medium", "high", "xhigh", "max"]
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TOOLS = [{"name": "get"}]


def made_up(source):
    return TemplateCaps(ChatTemplate(source))


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("Qwen-Qwen3-0.6B", "assistant\n", "<think>\n\n</think>\n\n"),
        ("Qwen3.5-4B", "<think>\n", "<think>\n\n</think>\n\n"),
        ("Qwen-QwQ-32B", "<think>\n", "</think>"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "<think>\n", "</think>"),
        ("deepseek-ai-DeepSeek-V3.1", "<think>", "<think></think>"),
        ("deepseek-ai-DeepSeek-V4", "<think>", "</think>"),
        ("google-gemma-4-31B-it", "model\n", "<|channel>thought\n<channel|>"),
        ("GLM-4.7-Flash", "<think>", "</think>"),
        ("Kimi-K3", "<|open|>think<|sep|>", "<|open|>response<|sep|>"),
        ("tencent-Hy3", "<think:opensource>", "</think:opensource>"),
        ("Cohere2MoE", "<|START_THINKING|>", "<|END_THINKING|>"),
        ("MiniMax-M3", "ai\n", "</mm:think>"),
        ("ByteDance-Seed-OSS", "assistant\n", "</seed:think>"),
        ("upstage-Solar-Open-100B", "a<|end|><|begin|>assistant", "<|think|><|end|><|begin|>assistant"),
    ],
)
def test_reasoning_is_on_unless_any_option_turns_it_off(all_caps, render_chat, name, on, off):
    for options in ({}, {"reasoning_effort": "high"}, {"reasoning_budget": 9}):
        assert render_chat(all_caps[name], "a", **options).prompt.endswith(on)
    for options in (
        {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}},
        {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_budget": 0},
    ):
        assert render_chat(all_caps[name], "a", **options).prompt.endswith(off)


def test_no_template_refuses_an_effort(all_caps, render_chat):
    for caps in all_caps.values():
        assert all(
            "asked" in render_chat(caps, "asked", reasoning_effort=effort).prompt for effort in EFFORTS
        )


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("openai-gpt-oss-120b", "xhigh", "Reasoning: high"),
        ("openai-gpt-oss-120b", "none", "Reasoning: low"),
        ("openai-gpt-oss-120b", None, "Reasoning: medium"),
        ("tencent-Hy3", "medium", "reasoning_effort:high"),
        ("tencent-Hy3", "none", "reasoning_effort:no_think"),
        ("Kimi-K3", "low", "`thinking_effort=low`"),
        ("muse-glimmer", "medium", "Reasoning strength: medium"),
        ("muse-spark", "max", "Reasoning strength: 256"),
        ("thinkingmachines-Inkling", "none", "effort level: 0<"),
        ("deepseek-ai-DeepSeek-V4", "xhigh", "Absolute maximum"),
    ],
)
def test_a_template_is_given_the_nearest_effort_that_it_takes(all_caps, render_chat, name, effort, expected):
    assert expected in render_chat(all_caps[name], "a", reasoning_effort=effort).prompt


def strict(efforts, default):
    return (
        f"{{% set e = reasoning_effort | default('{default}') %}}"
        f"{{{{ e if e in {efforts} else raise_exception('No such effort') }}}}"
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "{% if enable_thinking %}"
            + strict(["low", "medium", "xhigh"], "xhigh")
            + "{% else %}off{% endif %}",
            "off xhigh low low medium xhigh xhigh xhigh",
        ),
        (strict(["none", "high"], "none"), "none high high high high high high high"),
        (
            strict(["instant", "low", "high"], "instant") + "{{ '<think></think>' if e == 'instant' }}",
            "instant<think></think> high low low high high high high",
        ),
        ("{{ 'High' if reasoning_effort == 'high' else 'Max' }}", "High Max High High High High Max Max"),
    ],
)
def test_the_efforts_of_an_unknown_template_are_found(render_chat, source, expected):
    caps = made_up(TURNS + source)
    assert [
        render_chat(caps, "a", reasoning_effort=one).prompt.split()[-1] for one in EFFORTS
    ] == expected.split()


@pytest.mark.parametrize(
    ("name", "budget"),
    [("Qwen3.5-4B", 1024), ("deepseek-ai-DeepSeek-V4", 1024), ("openai-gpt-oss-120b", None)],
)
def test_an_effort_that_the_template_cannot_pass_on_is_a_budget(all_caps, render_chat, name, budget):
    assert all_caps[name].reasoning_controls.budget_tokens(ChatOptions(reasoning_effort="low")) == budget
    assert "maximum" not in render_chat(all_caps[name], "a", reasoning_effort="low").prompt


@pytest.mark.parametrize(
    "name", ["GLM-4.7-Flash", "deepseek-ai-DeepSeek-V4", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"]
)
def test_earlier_reasoning_is_kept_unless_the_request_says_not_to(all_caps, render_chat, name):
    user = {"role": "user", "content": "a"}
    messages = [user, {"role": "assistant", "content": "b", "reasoning_content": "Hm."}, user]
    assert "Hm." in render_chat(all_caps[name], messages).prompt
    assert (
        "Hm."
        not in render_chat(
            all_caps[name], messages, chat_template_kwargs={"preserve_reasoning": False}
        ).prompt
    )


def test_reasoning_reaches_a_template_that_takes_it_as_a_part(all_caps, render_chat):
    user = {"role": "user", "content": "a"}
    messages = [user, {"role": "assistant", "content": "b", "reasoning_content": "Hm."}, user]
    assert (
        "[THINK]Hm.[/THINK]b"
        in render_chat(all_caps["mistralai-Ministral-3-14B-Reasoning-2512"], messages).prompt
    )


MUSE = " to=self<|message|>Hm.<|eom|><|start|>assistant"
INKLING = "<|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Hi<|end_message|>"


@pytest.mark.parametrize(
    ("name", "effort", "reply"),
    [
        ("muse-glimmer", None, f"{MUSE} to=user<|message|>Hi"),
        ("muse-spark", None, f"{MUSE} to=commentary<|message|>H<|eom|><|start|>assistant<|message|>i"),
        ("tencent-Hy3", None, "Hm.</think:opensource>Hi"),
        ("thinkingmachines-Inkling", None, INKLING),
        ("thinkingmachines-Inkling-2-Small", None, f"<|message_model|>{INKLING}"),
        ("Cohere2MoE", None, "Hm.<|END_THINKING|><|START_TEXT|>Hi<|END_TEXT|>"),
        ("Cohere2MoE", None, "Hm.<|START_TEXT|>Hi<|END_TEXT|>"),
        (
            "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
            None,
            "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Hi<|END_RESPONSE|>",
        ),
        ("upstage-Solar-Open-100B", None, "<|think|>Hm.<|end|><|begin|>assistant<|content|>Hi<|end|>"),
        ("Apriel-1.6-15b-Thinker-fixed", None, "Hm.\n[BEGIN FINAL RESPONSE]\nHi"),
        (
            "unsloth-Apriel-1.5",
            None,
            "Here are my reasoning steps:\nHm.\n[BEGIN FINAL RESPONSE]\nHi[END FINAL RESPONSE]",
        ),
        ("Apertus-8B-Instruct", None, "<|inner_prefix|>Hm.<|inner_suffix|>Hi"),
        ("ibm-granite-granite-3.3-2B-Instruct", None, "<think>Hm.</think><response>Hi</response>"),
        ("IFM-K2-Horizon", "medium", "Hm.</ifm|think_fast>Hi"),
        ("IFM-K2-Horizon", "low", "Hm.</ifm|think>Hi"),
    ],
)
def test_each_familys_reasoning_stays_out_of_the_answer(
    all_caps, render_chat, plain_tag_vocab, name, effort, reply
):
    caps = all_caps[name]
    rendered = render_chat(caps, "a", reasoning_effort=effort)
    prompt = {"reasoning": rendered.reasoning_format, "prompt": rendered.prompt}
    for tools in ([], TOOLS):
        for pieces in ([reply], smallest_pieces(reply, plain_tag_vocab)):
            parser = make_parser(plain_tag_vocab, caps.tool_format, tools, **prompt)
            assert parse(parser, pieces) == ("Hm.", "Hi", [])
    parser = make_parser(
        plain_tag_vocab, "generic", reasoning_budget=3, options={"choices": ["yes"]}, **prompt
    )
    assert random_reply(parser, plain_tag_vocab, 0)[1] == "yes"


def test_every_template_that_writes_reasoning_has_a_format(all_caps, render_chat):
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b", "reasoning_content": "Hm."},
    ]
    writers = (
        name
        for name, caps in all_caps.items()
        if "Hm." in render_chat(caps, messages, continue_final_message=False).history(2)
    )
    # This one transcribes speech, and what it has there is the name of the language.
    assert [name for name in writers if not all_caps[name].reasoning_format] == ["Qwen3-ASR"]


@pytest.mark.parametrize(
    ("opening", "closing", "answer_opening", "prompt_end"),
    [
        ("<ponder>\n", "\n</ponder>\n", "", ""),
        ("[PLAN]", "[/PLAN]", "", "[PLAN]"),
        ("<mind>", "<end><bot>", "<say>", ""),
    ],
)
def test_the_format_of_an_unknown_template_is_derived(
    render_chat, plain_tag_vocab, opening, closing, answer_opening, prompt_end
):
    reasoning = f"{{{{ {opening!r} + m.reasoning_content + {closing!r} if m.reasoning_content }}}}"
    caps = made_up(
        "{% for m in messages %}{% if m.role == 'assistant' %}<bot>"
        + reasoning
        + answer_opening
        + "{% else %}<human>{% endif %}{{ m.content }}<end>{% endfor %}"
        + f"{{{{ '<bot>{prompt_end}' if add_generation_prompt }}}}"
    )
    rendered = render_chat(caps, "a")
    parser = make_parser(
        plain_tag_vocab, "generic", reasoning=rendered.reasoning_format, prompt=rendered.prompt
    )
    reply = f"{opening}Hm.{closing}{answer_opening}Hi".removeprefix(prompt_end)
    assert parse(parser, reply) == ("Hm.", "Hi", [])
