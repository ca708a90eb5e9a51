"""KoboldCpp's prompts: an adapter gives the text before and after each role's message."""

from collections.abc import Mapping

from corral.catalog.templates.go_functions import literal

# What KoboldCpp uses for a key that an adapter leaves out.
_ALPACA = {
    "chat_start": "",
    "system_start": "\n### Instruction:\n",
    "system_end": "",
    "user_start": "\n### Instruction:\n",
    "user_end": "",
    "assistant_start": "\n### Response:\n",
    "assistant_end": "",
    "tools_start": "",
    "tools_end": "",
}
KEYS = (*_ALPACA, "assistant_gen")

_CHAT = """\
{{ marks.chat_start }}
{%- for m in messages %}
{% set role = "tools" if m.role == "tool" else m.role %}
{{ marks[role ~ "_start"] }}{{ m.get("content") or "" }}{{ marks[role ~ "_end"] }}
{%- endfor %}
{{ marks.get("assistant_gen", marks.assistant_start) if add_generation_prompt }}"""


def chat(adapter: Mapping[str, str]) -> str:
    return f"{{% set marks = {literal({**_ALPACA, **adapter})} %}}\n{_CHAT}"


def stops(adapter: Mapping[str, str]) -> list[str]:
    """Many of these formats have no token that ends a turn, so the start of the next one does."""
    return [{**_ALPACA, **adapter}[key].strip() for key in ("user_start", "assistant_start")]
