"""Checks that an optional extra (transformers, grpc or ray) is installed."""

import shlex
from importlib.util import find_spec

from corral.core.errors import ModelError

_MODULES = {"transformers": ("torch", "transformers"), "grpc": ("grpc", "grpc_tools"), "ray": ("ray",)}


def require(what: str, extra: str) -> None:
    """Raise `ModelError` if the extra that `what` needs is missing. None of its modules is imported.

    The message names the extra's packages and not `corral[extra]`, because Corral may not have come from PyPI.
    """
    if not all(map(find_spec, _MODULES[extra])):
        from importlib.metadata import requires

        lines = (line.partition(";") for line in requires("corral") or ())
        packages = [package.strip() for package, _, marker in lines if extra in marker]
        raise ModelError(f"{what} needs the {extra} extra. Run: pip install {shlex.join(packages)}")
