"""Pairs a model with the projector that lies beside it."""

from functools import lru_cache
from pathlib import Path

from corral.catalog.filenames import children, is_quant, pair_projectors
from corral.catalog.keys.entry import ConfigEntry
from corral.catalog.modelfiles.builder import ConfigBuilder
from corral.catalog.weights.header import read_header
from corral.core.errors import ModelError
from corral.core.stamps import cache_key

# In these, `projection_dim` is the image encoder's own and says nothing about the model.
_OLD_KINDS = ("clip.has_llava_projector", "clip.has_minicpmv_projector")


def pair(config: ConfigBuilder) -> None:
    """Nobody asked for this projector, so one that would stop the model from loading is left out."""
    if config.has("mmproj") or config.kind not in ("chat", "completion"):
        return
    folder = config.weights.parent
    # A repository may give each quantization a folder, and keep the projector above them.
    folders = (folder, folder.parent) if is_quant(folder.name) else (folder,)
    projector = _pairs(folders, tuple(map(cache_key, folders))).get(config.weights)
    if projector is None:
        return
    try:
        header = read_header(projector)
    except ModelError as error:
        config.warnings.append(f"{error} Until then the model cannot see images.")
        return
    width = header.integer("clip.vision.projection_dim")
    if width and width != config.summary.width and not any(map(header.metadata.get, _OLD_KINDS)):
        config.warnings.append(f"{projector} is not used, since it is for a model of another size.")
    else:
        config.set("mmproj", ConfigEntry("mmproj", str(projector), projector, 1))
        config.paired = True


@lru_cache(maxsize=4096)
def _pairs(folders: tuple[Path, ...], _keys: object) -> dict[Path, Path]:
    return pair_projectors([path for folder in folders for path in children(folder)])
