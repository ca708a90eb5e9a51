"""Resolves a model's name to its weights and settings on this machine.

Start at `Catalog`, in catalog.py. A lookup has three stages:

- discovery.py and folders.py turn what is on disk into candidates, by the names of the files. labels.py
  picks one of a repository's or a folder's models, and side_files.py its projector and its MTP head.
- hub/ downloads the chosen candidate if need be, and convert/ turns safetensors into GGUF.
- weights/ reads the headers and modelfiles/ reads the settings, which gives a `ModelFile` or a `ModelInfo`.
  templates/ compiles other programs' prompt templates to Jinja on the way.
"""

from corral.catalog.catalog import Catalog
from corral.catalog.model import ModelFile, ModelInfo
from corral.catalog.progress import Progress, Step

__all__ = ["Catalog", "ModelFile", "ModelInfo", "Progress", "Step"]
