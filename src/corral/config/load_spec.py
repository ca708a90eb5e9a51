"""The description of a model that a worker process needs in order to load it."""

import os
from dataclasses import dataclass
from pathlib import Path

from corral.config.backends import CONFIG
from corral.config.model import Settings
from corral.core.model_info import Kind

# What transformers reads from a checkpoint's folder, besides its config and its weights.
_CHECKPOINT_FILES = (
    *("chat_template.jinja", "chat_template.json", "generation_config.json", "added_tokens.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("vocab.json", "vocab.txt", "merges.txt"),
)


@dataclass(frozen=True)
class Reference:
    """The name that a model file gives its weights, and that file's folder, for an external backend to resolve."""

    name: str
    folder: Path


@dataclass(frozen=True)
class LoadSpec:
    """The resolved files and settings of one model."""

    parts: list[Path]
    """The GGUF file, the parts of a split one, or a checkpoint's config.json and weights."""
    kind: Kind
    draft_model: Path | None
    cache_folder: Path
    """The shared folder to which KV cache prefixes are offloaded."""
    settings: Settings
    mmproj: Path | None = None
    """The multimodal projector: the one in the settings, or else one that lies beside the model."""
    reference: Reference | None = None
    trusts_code: bool = False
    """Whether the model file lets transformers run the code that came with the checkpoint."""
    mtp_head: tuple[Path, ...] = ()
    """The file of the head for multi-token prediction that lies beside the model, or the parts of a split one."""

    @property
    def files(self) -> list[Path]:
        """Every file that shapes the model's replies: its weights, adapters, projector, draft model and templates.

        A checkpoint's tokenizer has several possible files, and those that are missing are listed too.
        """
        settings = self.settings
        templates = filter(
            os.path.isfile, filter(None, (settings.chat_template, settings.completion_template))
        )
        others = (self.draft_model, self.mmproj, *settings.lora, *templates)
        configs = (part for part in self.parts if part.name == CONFIG)
        beside = (config.with_name(name) for config in configs for name in _CHECKPOINT_FILES)
        return [*self.parts, *self.mtp_head, *beside, *(Path(path) for path in others if path)]
