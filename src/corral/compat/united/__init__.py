"""A model backend for KoboldAI United.

To install it, create `modeling/inference_models/corral/class.py` in United with this one line:

    from corral.compat.united import *
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from corral.compat.united.backend import model_backend

__all__ = ["model_backend", "model_backend_name", "model_backend_type"]

model_backend_name = "Corral"
model_backend_type = "ggml"


def __getattr__(name: str) -> Any:
    # The backend subclasses one of United's classes, so it can be imported only inside United.
    if name == "model_backend":
        return import_module("corral.compat.united.backend").model_backend
    raise AttributeError(f"module 'corral.compat.united' has no attribute {name!r}")
