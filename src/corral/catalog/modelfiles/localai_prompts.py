"""The keys of a LocalAI model that shape its prompts: `template`, `roles` and `system_prompt`."""

import os
from collections.abc import Sequence
from pathlib import Path

from corral.catalog.keys.entry import ConfigEntry
from corral.catalog.modelfiles import references
from corral.catalog.modelfiles.builder import ConfigBuilder
from corral.catalog.templates.go_tokens import GoTemplate
from corral.catalog.templates.localai import PromptTemplates
from corral.core.errors import ModelError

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
    path = references.local(file, config.folders)
    if path is None:
        raise references.missing(file)
    text = config.read(path)
    if not text.strip():
        raise ModelError(f"{path} is empty; write the template in it, or remove it.")
    return GoTemplate(text, str(path))
