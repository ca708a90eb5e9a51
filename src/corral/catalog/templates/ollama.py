"""Turns Ollama's Go prompt templates into Jinja chat templates."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from corral.catalog.templates import go
from corral.catalog.templates.go import MACROS, GoTemplate, literal

# The fields that an Ollama template may use.
_GO_FIELDS = frozenset({
    "System", "Prompt", "Suffix", "Response", "First", "Think", "ThinkLevel", "IsThinkSet",
    "Messages", "Role", "Content", "Thinking", "Images", "ToolCalls", "ToolName", "ToolCallID", "ID",
    "Tools", "Type", "Function", "Name", "Description", "Arguments", "Parameters", "Properties", "Required",
    "Enum", "Items", "AnyOf",
})  # fmt: skip

# As in Ollama, consecutive messages with the same role are joined, unless they are tool results.
_COLLATE_JINJA = """\
{% set state = namespace(all=[], system="", prompt="", response="") %}
{% for m in messages %}
{% set content, last = m.get("content") or "", state.all[-1] if state.all else {} %}
{% if last.role == m.role and m.role != "tool" %}
{% set state.all = state.all[:-1] + [dict(
    last, content=last.content ~ "\\n\\n" ~ content, toolCalls=last.toolCalls + (m.get("tool_calls") or []))] %}
{% else %}
{% set state.all = state.all + [{
    "role": m.role, "content": content, "thinking": m.get("reasoning_content") or "",
    "toolCalls": m.get("tool_calls") or [], "toolName": m.get("name") or "",
    "toolCallID": m.get("tool_call_id") or ""}] %}
{% endif %}
{% endfor %}
{% set thinking = {"think": enable_thinking is not false, "isThinkSet": true, "thinkLevel": reasoning_effort or ""} %}
"""

_WHOLE_JINJA = """\
{% set system = messages | selectattr("role", "eq", "system") | map(attribute="content") | join("\\n\\n") %}
{{ whole(dict(thinking, system=system, messages=state.all, tools=tools or [], response="")) }}"""

_BY_TURN_JINJA = """\
{% for m in state.all %}
{% if state.response and m.role in ("system", "user") or state.prompt and m.role == "system" %}
{{ turn(dict(thinking, system=state.system, prompt=state.prompt, response=state.response)) }}
{%- set state.system = "" %}{% set state.prompt = "" %}{% set state.response = "" %}
{% endif %}
{% if m.role == "system" %}{% set state.system = m.content %}
{% elif m.role == "user" %}{% set state.prompt = m.content %}
{% elif m.role == "assistant" %}{% set state.response = m.content %}
{% endif %}
{% endfor %}
{{ last_turn(dict(thinking, system=state.system, prompt=state.prompt, response=state.response)) }}"""


@lru_cache(maxsize=256)
def chat(template: GoTemplate) -> str:
    """Return the Jinja chat template that renders a conversation as Ollama would with `template`.

    A template that uses `.Messages` is run once on the whole conversation. An older one is run for each turn,
    and in the last turn its output ends at `.Response`.
    """
    if template.mentions("Messages"):
        return MACROS + go.macro("whole", template, _GO_FIELDS) + _COLLATE_JINJA + _WHOLE_JINJA
    if not template.mentions("Response"):
        template = replace(template, text=template.text + "{{ .Response }}")
    macros = go.macro("turn", template, _GO_FIELDS) + go.macro(
        "last_turn", template, _GO_FIELDS, until="Response"
    )
    return MACROS + macros + _COLLATE_JINJA + _BY_TURN_JINJA


def opened_with(opening: Sequence[tuple[str, str]], jinja: str) -> str:
    """Return `jinja` with the (role, text) pairs of `opening` put before every chat, after its system message."""
    listed = literal([{"role": role, "content": text} for role, text in opening])
    return (
        '{% set opens = 1 if messages and messages[0].role == "system" else 0 %}'
        f"{{% set messages = messages[:opens] + {listed} + messages[opens:] %}}{jinja}"
    )
