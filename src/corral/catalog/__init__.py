"""From a model's name to its weights on this machine: files, folders, Hugging Face and conversion."""

from corral.catalog.catalog import Catalog
from corral.catalog.model import ModelFile, ModelInfo
from corral.catalog.progress import Progress, Step

__all__ = ["Catalog", "ModelFile", "ModelInfo", "Progress", "Step"]
