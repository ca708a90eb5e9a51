"""Makes a candidate of a model file that names its weights."""

from collections.abc import Callable, Sequence
from pathlib import Path

from corral.catalog import folders, projectors, references
from corral.catalog.candidate import Candidate
from corral.catalog.config import Config
from corral.catalog.entry import Entry
from corral.catalog.origin import Origin
from corral.core.errors import ModelNotFoundError


def candidate(
    name: str,
    weights: Entry,
    models_dirs: Sequence[Path],
    read: Callable[[Config], None],
    uri: str | None = None,
) -> Candidate:
    """`read` gives the file's other keys to a `Config`. `uri` is where missing weights come from."""
    path = references.local(weights, models_dirs)
    try:
        place = folders.locate(path, None) if path else references.download(weights, uri)
    except ModelNotFoundError as error:
        raise weights.fault(f"must name one model: {str(error).rstrip('.')}") from None

    def configure(config: Config) -> None:
        config.folders = models_dirs
        config.downloaded = path is None
        if path:
            config.find(weights)
        read(config)
        projectors.pair(config)

    wanted, path = (place, path) if isinstance(place, Origin) else (None, place.path)
    source = weights.file
    return Candidate(
        name, path or source, source=source, line=weights.line, wanted=wanted, configure=configure
    )
