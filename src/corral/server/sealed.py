"""Reasoning in the opaque field that clients send back even if they drop the text. Encoded, not encrypted."""

import base64

_PREFIX = "corral1."


def seal(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Nothing, if another service sealed it."""
    try:
        return base64.b64decode(sealed.removeprefix(_PREFIX)).decode() if sealed.startswith(_PREFIX) else ""
    except ValueError:
        return ""
