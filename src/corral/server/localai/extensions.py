"""LocalAI's own fields in a request to generate. Most are options already, under the same names."""

from corral.apis.common.encoding import Json
from corral.apis.common.protocol import Unsupported
from corral.core.options import Options

_ENVELOPE = "x-localai-extensions"

# These belong to a model's load, so a model's file or a flag sets them.
UNSUPPORTED: Unsupported = {
    "rope_freq_base": (0,),
    "rope_freq_scale": (0,),
    "tokenizer": ("",),
    "model_base_name": ("",),
    "backend": ("", "llama-cpp", "llama", "go-llama", "llama-stable"),
}


def unpacked(body: Json) -> Json:
    """With every field at the top. One that was there already comes first."""
    if (inner := body.get(_ENVELOPE)) is not None:
        if not isinstance(inner, dict):
            raise ValueError(f"{_ENVELOPE} must be an object.")
        body = {name: value for name, value in body.items() if value is not None}
        taken = {name for names in Options.spellings().values() if body.keys() & names for name in names}
        body = {name: value for name, value in inner.items() if name not in taken} | body
    if schema := body.get("grammar_json_functions"):
        if body.get("json_schema") is not None:
            raise ValueError("grammar_json_functions and json_schema cannot be enforced together; give one.")
        return body | {"json_schema": schema}
    return body
