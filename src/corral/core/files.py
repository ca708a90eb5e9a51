"""Where Corral keeps its own files: under the home that was given, `CORRAL_HOME`, or the platform's folders."""

import os
from pathlib import Path

import platformdirs


def home_folder(given: Path | None = None) -> Path:
    return _chosen(given) or platformdirs.user_data_path("corral", False)


def cache_folder(home: Path | None = None) -> Path:
    chosen = _chosen(home)
    return chosen / "cache" if chosen else platformdirs.user_cache_path("corral", False)


def _chosen(home: Path | None) -> Path | None:
    chosen = home or os.environ.get("CORRAL_HOME")
    return Path(os.path.expanduser(chosen)).absolute() if chosen else None  # noqa: PTH111 (never raises)
