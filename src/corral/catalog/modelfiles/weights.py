"""Makes a candidate of a model file that names its weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from corral.catalog import folders
from corral.catalog import folders as projectors
from corral.catalog.candidate import Candidate
from corral.catalog.hub.source import RemoteSource
from corral.catalog.modelfiles import references
from corral.catalog.modelfiles.builder import ConfigBuilder
from corral.catalog.modelfiles.documents import ConfigEntry
from corral.config.load_spec import Reference
from corral.core.errors import ModelNotFoundError


def candidate(
    name: str,
    weights: ConfigEntry,
    models_dirs: Sequence[Path],
    read: Callable[[ConfigBuilder], None],
    uri: str | None = None,
    label: str | None = None,
) -> Candidate:
    """`read` gives the file's other keys to a `ConfigBuilder`. Missing weights come from `uri`; `label` is their quant."""
    path = references.local(weights, models_dirs)
    try:
        place = folders.locate(path, label) if path else references.download(weights, uri)
    except ModelNotFoundError as error:
        raise weights.fault(f"must name one model: {str(error).rstrip('.')}") from None
    if label and isinstance(place, RemoteSource):
        place = replace(place, quant=label)

    def configure(config: ConfigBuilder) -> None:
        config.folders = models_dirs
        config.downloaded = path is None
        if path:
            config.find(weights)
        read(config)
        projectors.pair(config)

    wanted, path = (place, path) if isinstance(place, RemoteSource) else (None, place.path)
    source = weights.file
    return Candidate(
        name, path or source, source=source, line=weights.line, wanted=wanted, configure=configure
    )


def external(
    name: str, weights: ConfigEntry, models_dirs: Sequence[Path], read: Callable[[ConfigBuilder], None]
) -> Candidate:
    """Its backend finds, fetches and reads the weights."""
    source, written = weights.file, weights.text().strip()
    path = references.local(weights, models_dirs) if written else None
    is_as_written = path in (None, source.parent / written)
    reference = Reference(written if is_as_written else str(path), source.parent)

    def configure(config: ConfigBuilder) -> None:
        config.folders = models_dirs
        read(config)

    return Candidate(
        name, path or source, source=source, line=weights.line, reference=reference, configure=configure
    )
