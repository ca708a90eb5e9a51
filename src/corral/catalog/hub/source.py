"""A model that has to be downloaded or converted before it can be loaded."""

import re
from dataclasses import dataclass
from pathlib import Path

_REPOSITORY = re.compile(r"(?P<source>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[^:]+))?", re.ASCII)
_MODEL_SUFFIXES = (".gguf", ".bin", ".safetensors", ".yaml", ".yml", ".kcpps", ".kcppt")


@dataclass(frozen=True)
class RemoteSource:
    source: str
    """`owner/repo`, or the absolute path of a folder of safetensors."""
    quant: str | None = None
    """None asks for the default. A file's name asks for that file."""
    snapshot: Path | None = None
    """The repository's safetensors in Hugging Face's cache, which saves the download."""

    @property
    def folder(self) -> Path | None:
        return Path(self.source) if Path(self.source).is_absolute() else None

    @property
    def identity(self) -> str:
        """Hugging Face ignores the case of a repository's name."""
        return self.source if self.folder else self.source.casefold()

    @property
    def name(self) -> str:
        base = self.folder.name if self.folder else self.source
        return f"{base}:{self.quant}" if self.quant else base


def repository_source(name: str) -> RemoteSource | None:
    """None unless `name` has the form `owner/repo[:quant]`."""
    parts = _REPOSITORY.fullmatch(name)
    if parts and not parts["source"].lower().endswith(_MODEL_SUFFIXES):
        return RemoteSource(parts["source"], parts["quant"])
    return None
