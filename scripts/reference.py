"""Writes docs/reference.md from the declarations in corral.core."""

from pathlib import Path

from corral.core.chat_options import ChatOptions
from corral.core.declared import Declared
from corral.core.hosting import Hosting
from corral.core.options import Options
from corral.core.settings import GROUPS

PAGE = Path(__file__).resolve().parent.parent / "docs/reference.md"
TEMPLATE = """\
# Options and settings

`scripts/reference.py` writes this page from the declarations in `src/corral/core/`.

## Options

Keywords in Python, and fields of the body over HTTP.

{options}

[Sampling](sampling.md) gives the order in which these apply.

## Chat options

For [tools and reasoning](tools.md), beside the options.

{chat_options}

## Hosting

Keywords of `Engine` and flags of `corral serve`, for [all models together](serving.md).

{hosting}

## Settings

Keywords of `Engine`, flags of `corral serve` (`--kv-tokens`) and variables (`CORRAL_KV_TOKENS`), and keys of a
[model file](model-files.md). All are honoured but the last two groups, which are reported when set.

{settings}
"""


def table(declared: type[Declared]) -> str:
    rows = ["| Name | Default | Meaning |", "|---|---|---|"]
    for name, spellings in declared.spellings().items():
        field = declared.model_fields[name]
        names = ", ".join(f"`{spelling}`" for spelling in dict.fromkeys([name, *spellings]))
        default = f"`{field.default}`" if type(field.default) in (int, float, bool) else ""
        rows.append(f"| {names} | {default} | {' '.join((field.description or '').split())} |")
    return "\n".join(rows)


def page() -> str:
    settings = "\n\n".join(f"### {title}\n\n{table(group)}" for title, group in GROUPS.items())
    return TEMPLATE.format(
        options=table(Options), chat_options=table(ChatOptions), hosting=table(Hosting), settings=settings
    )


if __name__ == "__main__":
    PAGE.write_text(page())
