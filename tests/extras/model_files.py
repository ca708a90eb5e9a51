"""Writes the model files of the backends' tests."""

from pathlib import Path

import yaml

PEER = Path(__file__).with_name("peer.py")


def write_model_file(folder, name, model, **keys):
    (folder / f"{name}.yaml").write_text(yaml.safe_dump({"parameters": {"model": str(model)}, **keys}))
    return name
