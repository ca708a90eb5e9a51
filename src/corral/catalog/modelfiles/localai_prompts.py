"""The keys of a LocalAI model that shape its prompts: `template`, `roles` and `system_prompt`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from corral.catalog.modelfiles import builder
from corral.catalog.modelfiles.builder import ConfigBuilder
from corral.catalog.modelfiles.documents import ConfigEntry
from corral.catalog.templates import go
from corral.catalog.templates.go import MACROS, GoTemplate, effort, literal
from corral.core.errors import ModelError

# MERGED: LocalAI's prompts: each message by itself, then the joined messages inside the chat template.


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


_CHAT, _COMPLETION = ("chat", "chat_message", "function"), ("completion", "edit")
_SEPARATOR, _OWN = "join_chat_messages_by_character", "use_tokenizer_template"
_FUNCTION_NEEDS = "is used only if `chat_message` writes calls in a known format; see `corral show`"


def read(entries: Sequence[ConfigEntry], config: ConfigBuilder) -> None:
    """With no entries, this still finds the `<model file>.tmpl` that stands in for every template."""
    given = _merged(entries)
    beside = Path(f"{config.weights}.tmpl")
    if os.path.exists(beside):  # noqa: PTH110 (never raises)
        given = {key: ConfigEntry(key, str(beside), beside, 1) for key in ("chat", *_COMPLETION)} | given
    prompts = PromptTemplates()
    if roles := given.pop("roles", None):
        prompts.roles = {role: text.text() for role, text in roles.keys().items()}
    if separator := given.pop(_SEPARATOR, None):
        prompts.separator = separator.text()
    if system := given.pop("system_prompt", None):
        prompts.system = system.text()

    uses_own = _OWN in given and given.pop(_OWN).switch()
    chat = None if uses_own else given.get("chat") or given.get("chat_message") or roles
    for key, entry in given.items():
        if key in _COMPLETION or (chat and key in _CHAT):
            prompts.templates[key] = _template(entry, config)
        elif key in _CHAT:
            config.skip(entry, "the GGUF's own chat template is used")
        elif key == "multimodal":
            config.skip(entry, "each image goes where its message has it")
        else:
            config.take(entry, (*_CHAT, *_COMPLETION, _SEPARATOR, _OWN))

    if chat:
        config.set("chat_template", chat.holding(prompts.chat()))
    if chat and "function" in given:
        config.warnings.append(given["function"].says(_FUNCTION_NEEDS))
    if completion := given.get("completion") or given.get("edit"):
        config.set("completion_template", completion.holding(prompts.completion()))
    if system and not prompts.chat_places_system():
        config.set("system_prompt", system)


def _merged(entries: Sequence[ConfigEntry]) -> dict[str, ConfigEntry]:
    given: dict[str, ConfigEntry] = {}
    for entry in reversed(entries):
        given |= entry.keys() if entry.key == "template" else {entry.key: entry}
        # This is the one key whose empty value means something.
        separator = entry.content.get(_SEPARATOR) if entry.key == "template" else None
        if separator and separator.content == "":
            given[_SEPARATOR] = separator
    return given


def _template(entry: ConfigEntry, config: ConfigBuilder) -> GoTemplate:
    """A value is a template, or names one. LocalAI would send a mistyped name to the model as the prompt."""
    text = entry.text()
    if "{{" in text:
        return GoTemplate(text, str(entry.file), entry.line)
    file = entry.holding(f"{text.strip().removesuffix('.tmpl')}.tmpl")
    path = builder.local(file, config.folders)
    if path is None:
        raise builder.missing(file)
    text = config.read(path)
    if not text.strip():
        raise ModelError(f"{path} is empty; write the template in it, or remove it.")
    return GoTemplate(text, str(path))
