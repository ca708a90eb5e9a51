"""Writes models as Ollama stores them."""

import hashlib
import json


def add(store, name, config=None, **layers):
    """Add the model `name` (host/namespace/model/tag). Each layer is a file, text, or data to write as JSON."""
    manifest = {
        "schemaVersion": 2,
        "config": _blob(
            store, "application/vnd.docker.container.image.v1+json", config or {"model_format": "gguf"}
        ),
        "layers": [
            _blob(store, f"application/vnd.ollama.image.{kind}", data) for kind, data in layers.items()
        ],
    }
    path = store / "manifests" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return path


def _blob(store, media_type, data):
    data = data.read_bytes() if hasattr(data, "read_bytes") else data
    data = data if isinstance(data, bytes) else (data if isinstance(data, str) else json.dumps(data)).encode()
    digest = hashlib.sha256(data).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").write_bytes(data)
    return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}
