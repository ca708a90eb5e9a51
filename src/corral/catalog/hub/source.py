"""`RemoteSource`, which identifies a model that has to be downloaded or converted before it can be loaded."""

import re
from dataclasses import dataclass
from pathlib import Path

_REPOSITORY = re.compile(r"(?P<source>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[^:]+))?", re.ASCII)
_SHORT_NAME = re.compile(r"[A-Za-z][\w.-]+(:[\w.-]+)?", re.ASCII)
_MODEL_SUFFIXES = (".gguf", ".bin", ".safetensors", ".yaml", ".yml", ".kcpps", ".kcppt")


@dataclass(frozen=True)
class RemoteSource:
    """A Hugging Face repository or a local folder of safetensors, and the quant that is wanted of it."""

    source: str
    """The repository as `owner/repo`, or the absolute path of the folder."""
    quant: str | None = None
    """The quant or the name of one GGUF file. None asks for the default."""
    snapshot: Path | None = None
    """The repository's safetensors in Hugging Face's cache, if they are there, which saves the download."""

    @property
    def folder(self) -> Path | None:
        """The local folder, or None for a repository."""
        return Path(self.source) if Path(self.source).is_absolute() else None

    @property
    def identity(self) -> str:
        """A key that is equal for all spellings of the source. Hugging Face ignores the case of a name."""
        return self.source if self.folder else self.source.casefold()

    @property
    def name(self) -> str:
        """The name that the model is listed under: the repository's or the folder's, and any `:quant`."""
        base = self.folder.name if self.folder else self.source
        return f"{base}:{self.quant}" if self.quant else base


def is_short_name(name: str) -> bool:
    """Return whether a name has the form of those in Ollama's library, such as `llama3.2` or `qwen3:8b`."""
    return bool(_SHORT_NAME.fullmatch(name)) and not name.partition(":")[0].lower().endswith(_MODEL_SUFFIXES)


def repository_source(name: str) -> RemoteSource | None:
    """Parse `owner/repo[:quant]`. Returns None for anything else, such as the relative path of a model."""
    parts = _REPOSITORY.fullmatch(name)
    if parts and not parts["source"].lower().endswith(_MODEL_SUFFIXES):
        return RemoteSource(parts["source"], parts["quant"])
    return None
