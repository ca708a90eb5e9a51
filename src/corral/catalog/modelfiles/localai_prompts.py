"""Turns LocalAI's prompt keys (`template`, `roles` and `system_prompt`) into Jinja chat and completion templates.

LocalAI formats each message by itself, joins the results, and passes them to the `chat` template as `.Input`.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from corral.catalog.modelfiles.builder import ConfigBuilder, find_local, missing_file_error
from corral.catalog.modelfiles.documents import ConfigEntry
from corral.catalog.templates import go
from corral.catalog.templates.go import MACROS, GoTemplate, literal
from corral.core.errors import ModelError

# The fields that a LocalAI template may use.
_GO_FIELDS = frozenset({
    "Input", "Instruction", "SystemPrompt", "SuppressSystemPrompt", "ReasoningEffort", "Metadata", "Functions",
    "Name", "Description", "Parameters", "Arguments", "Role", "RoleName", "Content", "MessageIndex",
    "LastMessage", "Function", "FunctionCall", "FunctionName",
})  # fmt: skip
_IDENTITY_TEMPLATE = GoTemplate("{{.Input}}", "")

# A tool call in the history is rendered as the model is asked to write it. LocalAI differs here: it renders
# OpenAI's wrapper, with the arguments as a quoted string.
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
    "functions": (tools or []) | map(attribute="function") | list, "reasoningEffort": reasoning_effort or ""}) }}"""

_COMPLETION_JINJA = """\
{{ (edit if instruction is defined else completion)({
    "input": input, "instruction": instruction or "", "systemPrompt": system}) }}"""

_CHAT_KEYS, _COMPLETION_KEYS = ("chat", "chat_message", "function"), ("completion", "edit")
_SEPARATOR_KEY, _USE_OWN_KEY = "join_chat_messages_by_character", "use_tokenizer_template"
_FUNCTION_WARNING = "is used only if `chat_message` writes calls in a known format; see `corral show`"


def read_prompts(entries: Sequence[ConfigEntry], config: ConfigBuilder) -> None:
    """Set the model's templates and system prompt from its prompt keys.

    A `<weights file>.tmpl` stands in for any chat, completion or edit template that is not given, even if
    there are no entries.
    """
    given = _merge_entries(entries)
    sidecar = Path(f"{config.weights}.tmpl")
    if os.path.exists(sidecar):  # noqa: PTH110 (never raises)
        given = {
            key: ConfigEntry(key, str(sidecar), sidecar, 1) for key in ("chat", *_COMPLETION_KEYS)
        } | given
    prompts = _PromptTemplates()
    if roles := given.pop("roles", None):
        prompts.roles = {role: text.text() for role, text in roles.as_dict().items()}
    if separator := given.pop(_SEPARATOR_KEY, None):
        prompts.separator = separator.text()
    if system := given.pop("system_prompt", None):
        prompts.system = system.text()

    uses_own = _USE_OWN_KEY in given and given.pop(_USE_OWN_KEY).boolean()
    chat = None if uses_own else given.get("chat") or given.get("chat_message") or roles
    for key, entry in given.items():
        if key in _COMPLETION_KEYS or (chat and key in _CHAT_KEYS):
            prompts.read(key, entry, config)
        elif key in _CHAT_KEYS:
            config.skip(entry, "the GGUF's own chat template is used")
        elif key == "multimodal":
            config.skip(entry, "each image goes where its message has it")
        else:
            config.take(entry, (*_CHAT_KEYS, *_COMPLETION_KEYS, _SEPARATOR_KEY, _USE_OWN_KEY))

    if chat:
        config.set("chat_template", chat.with_value(prompts.chat()))
    if chat and "function" in given:
        config.warnings.append(given["function"].message(_FUNCTION_WARNING))
    if completion := given.get("completion") or given.get("edit"):
        config.set("completion_template", completion.with_value(prompts.completion()))
    if system and not prompts.chat_writes_system_prompt():
        config.set("system_prompt", system)


@dataclass
class _PromptTemplates:
    """One model's Go templates and the values that they use, from which the Jinja is assembled."""

    templates: dict[str, GoTemplate] = field(default_factory=dict)
    """The Go templates, by their keys under `template`."""
    mistakes: dict[str, ModelError] = field(default_factory=dict)
    """The error of each template that cannot be used, by the same keys."""
    roles: dict[str, str] = field(default_factory=dict)
    """The text that goes before a message of each role."""
    separator: str = "\n"
    system: str = ""

    def read(self, key: str, entry: ConfigEntry, config: ConfigBuilder) -> None:
        """Add a template. As in LocalAI, a mistake in it fails only the requests that use it."""
        try:
            _macro(key, template := _read_template(entry, config))
        except ModelError as error:
            self.mistakes[key] = error
            config.warnings.append(f"{error} A request that needs `{key}` will fail.")
        else:
            self.templates[key] = template

    def chat(self) -> str:
        """Return the Jinja template for chat requests."""
        given = self._pick("chat_message", "chat", "function")
        constants = f"{{% set roles, separator = {literal(self.roles)}, {literal(self.separator)} %}}\n"
        return self._macros({"chat": _IDENTITY_TEMPLATE} | given) + constants + _CHAT_JINJA

    def completion(self) -> str:
        """Return the Jinja template for completion and edit requests."""
        given = self._pick("completion", "edit")
        return (
            self._macros({"completion": _IDENTITY_TEMPLATE, "edit": _IDENTITY_TEMPLATE} | given)
            + _COMPLETION_JINJA
        )

    def chat_writes_system_prompt(self) -> bool:
        return any(t.mentions("SystemPrompt") for t in self._pick("chat_message", "chat").values())

    def _pick(self, *keys: str) -> dict[str, GoTemplate]:
        return {key: self.templates[key] for key in keys if key in self.templates}

    def _macros(self, templates: Mapping[str, GoTemplate]) -> str:
        macros = [_macro(name, template) for name, template in templates.items() if name not in self.mistakes]
        macros += (
            f"{{% macro {name}(root) %}}{go.failing(error)}{{% endmacro %}}\n"
            for name, error in self.mistakes.items()
        )
        return MACROS + "".join(macros) + f"{{% set system = {literal(self.system)} %}}\n"


@lru_cache(maxsize=1024)
def _macro(name: str, template: GoTemplate) -> str:
    return go.macro(name, template, _GO_FIELDS)


def _merge_entries(entries: Sequence[ConfigEntry]) -> dict[str, ConfigEntry]:
    """Return the keys under `template` together with the other prompt keys. An earlier entry wins."""
    given: dict[str, ConfigEntry] = {}
    for entry in reversed(entries):
        given |= entry.as_dict() if entry.key == "template" else {entry.key: entry}
        # The separator is the one key whose empty value is meaningful.
        separator = entry.content.get(_SEPARATOR_KEY) if entry.key == "template" else None
        if separator and separator.content == "":
            given[_SEPARATOR_KEY] = separator
    return given


def _read_template(entry: ConfigEntry, config: ConfigBuilder) -> GoTemplate:
    """Return the Go template that an entry holds, or that is in the .tmpl file which it names.

    A missing file is an error here, where LocalAI would send the mistyped name to the model as the prompt.
    """
    text = entry.text()
    if "{{" in text:
        return GoTemplate(text, str(entry.file), entry.line)
    file = entry.with_value(f"{text.strip().removesuffix('.tmpl')}.tmpl")
    path = find_local(file, config.models_dirs)
    if path is None:
        config.consulted[entry.file.parent / file.text()] = (
            None  # The model is read again once the file is there.
        )
        raise missing_file_error(file)
    text = config.read_text(path)
    if not text.strip():
        raise ModelError(f"{path} is empty; write the template in it, or remove it.")
    return GoTemplate(text, str(path))
