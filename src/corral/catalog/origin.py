"""A model that has to be downloaded or converted before it can be loaded."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Origin:
    source: str
    """`owner/repo`, or the absolute path of a folder of safetensors."""
    quant: str | None = None
    """None asks for the default."""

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
