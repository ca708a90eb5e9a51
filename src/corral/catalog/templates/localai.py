"""LocalAI's prompts: each message by itself, then the joined messages inside the chat template."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from corral.catalog.templates import go
from corral.catalog.templates.go_functions import MACROS, effort, literal
from corral.catalog.templates.go_tokens import GoTemplate

_FIELDS = frozenset({
    "Input", "Instruction", "SystemPrompt", "SuppressSystemPrompt", "ReasoningEffort", "Metadata", "Functions",
    "Name", "Description", "Parameters", "Arguments", "Role", "RoleName", "Content", "MessageIndex",
    "LastMessage", "Function", "FunctionCall", "FunctionName",
})  # fmt: skip
_UNCHANGED = GoTemplate("{{.Input}}", "")

# A call is shown as the model is asked to write it. LocalAI shows OpenAI's wrapper, with the arguments quoted.
_CHAT_JINJA = """\
{% set state = namespace(pieces=[], suppress=false) %}
{% for m in messages %}
{% set calls = (m.get("tool_calls") or []) | map(attribute="function") | list %}
{% set call = calls[0] if calls | length == 1 else calls or none %}
{% set name = "assistant_function_call" if call and roles.get("assistant_function_call") else m.role %}
{% set role, content = roles.get(name, ""), m.get("content") or "" %}
{% if chat_message is defined %}
{% set piece = chat_message({
    "systemPrompt": system, "role": role, "roleName": name, "content": content, "functionCall": call,
    "functionName": m.get("name") or "", "messageIndex": loop.index0, "lastMessage": loop.last, "function": false}) %}
{% set state.pieces = state.pieces + ([piece] if piece else []) %}
{% else %}
{% set lines = [content and role ~ content, call and (role and role ~ " ") ~ json(call)] %}
{% set state.pieces = state.pieces + [lines | select | join("\\n")] %}
{% set state.suppress = state.suppress or name == "system" and content != "" %}
{% endif %}
{% endfor %}
{{ (function if tools and function is defined else chat)({
    "input": state.pieces | join(separator), "systemPrompt": system, "suppressSystemPrompt": state.suppress,
    "functions": (tools or []) | map(attribute="function") | list, "reasoningEffort": effort}) }}"""

_COMPLETION_JINJA = """\
{{ (edit if instruction is defined else completion)({
    "input": input, "instruction": instruction or "", "systemPrompt": system}) }}"""


@dataclass
class PromptTemplates:
    templates: dict[str, GoTemplate] = field(default_factory=dict)
    """By their keys under `template`."""
    roles: dict[str, str] = field(default_factory=dict)
    separator: str = "\n"
    system: str = ""

    def chat(self) -> str:
        given = self._pick("chat_message", "chat", "function")
        constants = f"{{% set roles, separator = {literal(self.roles)}, {literal(self.separator)} %}}\n"
        constants += effort(any(template.mentions("ReasoningEffort") for template in given.values()))
        return self._macros({"chat": _UNCHANGED} | given) + constants + _CHAT_JINJA

    def completion(self) -> str:
        given = self._pick("completion", "edit")
        return self._macros({"completion": _UNCHANGED, "edit": _UNCHANGED} | given) + _COMPLETION_JINJA

    def chat_places_system(self) -> bool:
        return any(t.mentions("SystemPrompt") for t in self._pick("chat_message", "chat").values())

    def _pick(self, *keys: str) -> dict[str, GoTemplate]:
        return {key: self.templates[key] for key in keys if key in self.templates}

    def _macros(self, templates: Mapping[str, GoTemplate]) -> str:
        macros = (_macro(name, template) for name, template in templates.items())
        return MACROS + "".join(macros) + f"{{% set system = {literal(self.system)} %}}\n"


@lru_cache(maxsize=1024)
def _macro(name: str, template: GoTemplate) -> str:
    return go.macro(name, template, _FIELDS)
