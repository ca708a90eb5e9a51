"""How a model is loaded. A setting's group says whether it is honoured, forwarded or obsolete."""

import os
from pathlib import Path
from typing import Any, Self

from corral.config import backends
from corral.config.base import ConfigModel
from corral.config.model import ComputeSettings, DeviceSettings, PositionSettings, WeightSettings
from corral.config.model_compat import ExternalSettings, ForwardedSettings, ObsoleteSettings
from corral.core.settings.serving import CommonSettings, DraftSettings, PromptCacheSettings, PromptSettings

__all__ = ["GROUPS", "CommonSettings", "ForwardedSettings", "ObsoleteSettings", "Settings"]

GROUPS: dict[str, type[ConfigModel]] = {
    "Common settings": CommonSettings,
    "Prompts and images": PromptSettings,
    "Prompt cache": PromptCacheSettings,
    "Drafts": DraftSettings,
    "Adapters, embeddings and metadata": WeightSettings,
    "Compute and memory": ComputeSettings,
    "GPUs": DeviceSettings,
    "RoPE and YaRN": PositionSettings,
    "External backends": ExternalSettings,
    "For transformers and external backends": ForwardedSettings,
    "Obsolete": ObsoleteSettings,
}


# Pydantic lists the fields of the last base first.
class Settings(
    ObsoleteSettings,
    ForwardedSettings,
    ExternalSettings,
    PositionSettings,
    DeviceSettings,
    ComputeSettings,
    WeightSettings,
    DraftSettings,
    PromptCacheSettings,
    PromptSettings,
    CommonSettings,
):
    def anchored(self, folder: Path) -> Self:
        """With each path made absolute. A draft model or a template is one only if such a file exists."""

        def absolute(path: str) -> str:
            return str(folder.absolute() / os.path.expanduser(path))  # noqa: PTH111 (never raises)

        paths: dict[str, Any] = {"lora": tuple(map(absolute, self.lora))} if self.lora else {}
        for name in ("mmproj", "prompt_cache_path", "draft_model", "chat_template"):
            if path := getattr(self, name):
                may_be_other = name in ("draft_model", "chat_template")
                if not may_be_other or os.path.exists(absolute(path)):  # noqa: PTH110 (never raises)
                    paths[name] = absolute(path)
        if targets := backends.declared(self.external_grpc_backends):
            paths["external_grpc_backends"] = tuple(
                f"{name}:{target if backends.is_address(target) else absolute(target)}"
                for name, target in targets.items()
            )
        return self.model_copy(update=paths)

    def for_draft_model(self) -> "Settings":
        """Those that are about the machine, and not about the weights."""
        return Settings(**self.given(ComputeSettings), **self.given(DeviceSettings))

    def unused(self) -> list[str]:
        """A line for each setting that asks for something which llama.cpp does not do."""
        forwarded = [
            f"{name} is only for transformers or an external backend, and this model runs on llama.cpp."
            for name in ForwardedSettings.model_fields
            if getattr(self, name)
        ]
        obsolete = [
            f"{name} is obsolete. {field.description}"
            for name, field in ObsoleteSettings.model_fields.items()
            if getattr(self, name)
        ]
        return forwarded + obsolete
