"""The optional parts of an installation."""

from importlib.util import find_spec

from corral.core.errors import ModelError


def require(what: str, extra: str, *modules: str) -> None:
    """Imports nothing."""
    if not all(map(find_spec, modules)):
        raise ModelError(f"{what} needs an extra. In Corral's folder, run: pip install '.[{extra}]'")
