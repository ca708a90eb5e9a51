"""Reports the settings that a backend other than llama.cpp does nothing with."""

import logging
from collections.abc import Collection

from corral.config.model_compat import ExternalSettings
from corral.core.settings import Settings

log = logging.getLogger(__name__)

_FOR_EVERY_BACKEND = ("backend", "keep_alive", "debug", *ExternalSettings.model_fields)


def report_unused_settings(settings: Settings, honoured: Collection[str], backend: str) -> None:
    given = settings.model_dump(exclude_defaults=True)
    if names := sorted(given.keys() - {*honoured, *_FOR_EVERY_BACKEND}):
        log.warning("%s %s nothing on %s.", ", ".join(names), "does" if len(names) == 1 else "do", backend)
