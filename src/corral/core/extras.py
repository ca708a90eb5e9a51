"""The optional parts of an installation."""

import shlex
from importlib.util import find_spec

from corral.core.errors import ModelError

_MODULES = {"transformers": ("torch", "transformers"), "grpc": ("grpc", "grpc_tools"), "ray": ("ray",)}


def require(what: str, extra: str) -> None:
    """Imports nothing of it. The remedy names the packages, since Corral itself may have come from anywhere."""
    if not all(map(find_spec, _MODULES[extra])):
        from importlib.metadata import requires

        lines = (line.partition(";") for line in requires("corral") or ())
        packages = [package.strip() for package, _, marker in lines if extra in marker]
        raise ModelError(f"{what} needs the {extra} extra. Run: pip install {shlex.join(packages)}")
