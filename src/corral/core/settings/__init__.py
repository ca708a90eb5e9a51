"""How a model is loaded. A setting's group says whether it is honoured, forwarded or obsolete."""

import os
from pathlib import Path
from typing import Any, Self

from corral.config import backends
from corral.config.base import Declared
from corral.config.model import Compute, Devices, Positions, Weights
from corral.config.model_compat import External, Forwarded, Obsolete
from corral.core.settings.serving import Common, Drafts, PromptCache, Prompts

__all__ = ["GROUPS", "Common", "Forwarded", "Obsolete", "Settings"]

GROUPS: dict[str, type[Declared]] = {
    "Common settings": Common,
    "Prompts and images": Prompts,
    "Prompt cache": PromptCache,
    "Drafts": Drafts,
    "Adapters, embeddings and metadata": Weights,
    "Compute and memory": Compute,
    "GPUs": Devices,
    "RoPE and YaRN": Positions,
    "External backends": External,
    "For transformers and external backends": Forwarded,
    "Obsolete": Obsolete,
}


# Pydantic lists the fields of the last base first.
class Settings(
    Obsolete, Forwarded, External, Positions, Devices, Compute, Weights, Drafts, PromptCache, Prompts, Common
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
        return Settings(**self.given(Compute), **self.given(Devices))

    def unused(self) -> list[str]:
        """A line for each setting that asks for something which llama.cpp does not do."""
        forwarded = [
            f"{name} is only for transformers or an external backend, and this model runs on llama.cpp."
            for name in Forwarded.model_fields
            if getattr(self, name)
        ]
        obsolete = [
            f"{name} is obsolete. {field.description}"
            for name, field in Obsolete.model_fields.items()
            if getattr(self, name)
        ]
        return forwarded + obsolete
