"""Which models there are. These read files, so they are called off the event loop."""

from collections.abc import Iterator
from dataclasses import replace

from corral.catalog import ModelInfo, names
from corral.client.async_engine import AsyncEngine
from corral.core.errors import CorralError


def models(engine: AsyncEngine) -> list[ModelInfo]:
    """Those served by their paths, then the catalog's."""
    listed = engine.catalog.list()
    served = [*_served(engine, listed)]
    return served + [info for info in listed if all(info.name != other.name for other in served)]


def named(engine: AsyncEngine, name: str) -> ModelInfo:
    """Never a path, and never a download."""
    infos = {info.name: info for info in reversed(models(engine))}
    if info := infos.get(name) or infos.get(names.untagged(name)):
        return info
    return infos[engine.catalog.find(name).name]


def tagged(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _served(engine: AsyncEngine, listed: list[ModelInfo]) -> Iterator[ModelInfo]:
    places = {(info.name, info.source or info.path) for info in listed}
    for file in engine.loaded:
        if (file.name, file.source or file.path) in places or not (file.source or file.path).exists():
            continue
        try:
            weights = engine.catalog.describe(str(file.path))
        except CorralError:
            continue
        yield replace(
            weights,
            name=file.name,
            kind=file.kind,
            source=file.source,
            settings=file.settings,
            defaults=file.defaults,
            stored=False,
        )
