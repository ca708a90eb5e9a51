"""Requests as real agents send them after one tool call, with our own texts and one tool of each kind."""

import pytest

from tests.server.weather import OSLO

SCHEMA = OSLO | {"$schema": "https://json-schema.org/draft/2020-12/schema", "additionalProperties": False}
CACHED = {"cache_control": {"type": "ephemeral"}}
ARGUMENTS = '{"city":"Oslo"}'

# Claude Code 2.1.358
CLAUDE_CODE = {
    "system": [
        {
            "type": "text",
            "text": "x-anthropic-billing-header: cc_version=2.1.358.79a; cc_entrypoint=sdk-cli;",
        },
        {"type": "text", "text": "You help.", **CACHED},
    ],
    "messages": [
        {
            "role": "user",
            "content": [{"type": "text", "text": "A reminder."}, {"type": "text", "text": "Hi"}],
        },
        {"role": "system", "content": [{"type": "text", "text": "The folder is empty."}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "corral1.SG0u"},
                {"type": "tool_use", "id": "call_1", "name": "weather", "input": {"city": "Oslo"}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": "sun", **CACHED}],
        },
    ],
    "tools": [
        {"name": "weather", "description": "Looks up.", "input_schema": SCHEMA},
        {"name": "later", "input_schema": {"type": "object", "properties": {}}, "defer_loading": True},
    ],
    "metadata": {"user_id": '{"device_id":"1"}'},
    "max_tokens": 32000,
    "thinking": {"type": "adaptive", "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
}

# Codex 0.177.3
FUNCTION = {
    "type": "function",
    "name": "weather",
    "description": "Looks up.",
    "strict": False,
    "parameters": OSLO,
}
CODEX = {
    "input": [
        *(
            {
                "type": "message",
                "id": f"msg_{i}",
                "role": role,
                "content": [{"type": "input_text", "text": "Hi"}],
            }
            for i, role in enumerate(["developer", "developer", "user", "user"])
        ),
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
            "encrypted_content": "corral1.SG0u",
        },
        {
            "type": "function_call",
            "id": "fc_1",
            "name": "weather",
            "arguments": ARGUMENTS,
            "call_id": "call_1",
        },
        {"type": "function_call_output", "id": "fco_1", "call_id": "call_1", "output": "sun"},
    ],
    "tools": [
        FUNCTION,
        {"type": "namespace", "name": "goals", "description": "Aims.", "tools": [FUNCTION]},
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "a"},
        },
        {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": OSLO},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "1",
    "text": {"verbosity": "low"},
    "client_metadata": {"thread_id": "1"},
}

# OpenCode 1.19.5
OPENCODE = {
    "messages": [
        {"role": "system", "content": "You help."},
        {"role": "user", "content": "Hi"},
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Hm.",
            "tool_calls": [
                {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
            ],
        },
        {"role": "tool", "tool_call_id": "call_1", "content": "sun"},
    ],
    "tools": [
        {
            "type": "function",
            "function": {"name": "weather", "description": "Looks up.", "parameters": SCHEMA},
        }
    ],
    "tool_choice": "auto",
    "max_tokens": 8192,
    "stream_options": {"include_usage": True},
}


@pytest.mark.parametrize(
    ("route", "body", "ending"),
    [
        ("messages?beta=true", CLAUDE_CODE, '"stop_reason":"end_turn"'),
        ("responses", CODEX, "event: response.completed"),
        ("chat/completions", OPENCODE, '"finish_reason":"stop"'),
    ],
    ids=["Claude Code", "Codex", "OpenCode"],
)
def test_an_agents_request_is_answered(server, route, body, ending):
    stream = server.http.post(f"/v1/{route}", json=body | {"model": "scripted", "stream": True}).text
    assert " sunny." in stream
    assert ending in stream
