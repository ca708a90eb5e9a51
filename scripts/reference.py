"""Writes docs/reference.md from the declarations in corral.core."""

from pathlib import Path

from corral.config.base import ConfigModel, shown
from corral.config.chat import ChatOptions
from corral.config.model import GROUPS, ObsoleteSettings
from corral.config.options import Options
from corral.config.server import AuthConfig, Hosting, ListenConfig, LogConfig, RequestLimits, Sources

PAGE = Path(__file__).resolve().parent.parent / "docs/reference.md"


def table(*kinds: type[ConfigModel]) -> str:
    rows = ["| Name | Default | Meaning |", "|---|---|---|"]
    for kind in kinds:
        for name, spellings in kind.spellings().items():
            field = kind.model_fields[name]
            names = ", ".join(f"`{spelling}`" for spelling in dict.fromkeys([name, *spellings]))
            default = shown(field.default) and f"`{shown(field.default)}`"
            rows.append(f"| {names} | {default} | {' '.join((field.description or '').split())} |")
    return "\n".join(rows)


def page() -> str:
    groups = (
        f"### {title}\n\n{table(group)}" for title, group in GROUPS.items() if group is not ObsoleteSettings
    )
    settings = "\n\n".join(groups)
    obsolete = ", ".join(f"`{name}`" for name in ObsoleteSettings.model_fields)
    return f"""\
# Reference

`scripts/reference.py` writes this page from the declarations in `src/corral/core/`. All but the options are also flags
of `corral serve` and variables, by their first name: `kv_tokens` is `--kv-tokens` and `CORRAL_KV_TOKENS`.

## Options

Keywords in Python, and fields of the body over HTTP. [Sampling](sampling.md) gives the order in which they apply.

{table(Options)}

### Chat options

{table(ChatOptions)}

## Settings

For each model: keywords of `Engine` and of `load`, and keys of a [model file](model-files.md).

{settings}

These are accepted, and get a warning that says why they do nothing: {obsolete}.

## Models

For [all models together](serving.md): keywords of `Engine`.

{table(Sources, Hosting)}

## The server

{table(ListenConfig, AuthConfig, LogConfig)}

### Limits

Past one comes a 413 for a body's size or values, a 429 with `Retry-After` for a queue, and otherwise a 400.

{table(RequestLimits)}
"""


if __name__ == "__main__":
    PAGE.write_text(page())
