"""Says what a reply left out or cut, and logs what a client does not show."""

import logging
from collections.abc import Collection
from functools import lru_cache

from corral.apis.common.encoding import Json

log = logging.getLogger(__name__)


def warned(*warnings: str | None) -> Json:
    given = dict.fromkeys(filter(None, warnings))
    return {"warning": " ".join(given)} if given else {}


def left_out(tool_types: Collection[str]) -> list[str]:
    """For tools that only a vendor's own service can run or describe. Agents send them unasked."""
    if not tool_types:
        return []
    kinds = ", ".join(sorted({repr(kind[:64]) for kind in tool_types})[:8])
    warning = (
        f"Corral has no built-in tools, so the model was not offered {kinds}. Turn that off in the client."
    )
    log_once(warning)  # Agents do not show a reply's `warning`.
    return [warning]


@lru_cache(maxsize=64)
def log_once(warning: str) -> None:
    log.warning("%s", warning)
