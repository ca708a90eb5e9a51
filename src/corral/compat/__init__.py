"""Drop-in replacements for other programs' inference engines.

- `LlamaCppInferenceEngine` replaces CodeGate's class of that name.
- `corral.compat.united` is a model backend for KoboldAI United.
- `corral.compat.pipe` speaks Hoperator's line protocol, for `corral pipe`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from corral.compat.codegate import LlamaCppInferenceEngine

__all__ = ["LlamaCppInferenceEngine"]


def __getattr__(name: str) -> Any:
    # CodeGate's class needs the OpenAI API's request models, which are slow to import. The other two do not.
    if name in __all__:
        return getattr(import_module("corral.compat.codegate"), name)
    raise AttributeError(f"module 'corral.compat' has no attribute {name!r}")
