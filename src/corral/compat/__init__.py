"""Stand-ins for other programs' engines: CodeGate's class, KoboldAI United's backend and the line protocol."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from corral.compat.codegate import LlamaCppInferenceEngine

__all__ = ["LlamaCppInferenceEngine"]


def __getattr__(name: str) -> Any:
    # It brings in the HTTP dialect, which is slow to import and which the other two do not need.
    if name in __all__:
        return getattr(import_module("corral.compat.codegate"), name)
    raise AttributeError(f"module 'corral.compat' has no attribute {name!r}")
