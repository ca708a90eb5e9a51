"""United's load form, derived from the settings, and what it sends back."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from corral.catalog.filenames import gguf_models
from corral.config.model import ComputeSettings, DeviceSettings, DraftSettings, PositionSettings, Settings
from corral.config.options import Options
from corral.core.errors import InvalidRequestError

Field = dict[str, Any]

# United's command line takes a field whose default is empty for one that must be given.
_AUTO = "auto"
_SETTINGS = (
    *("context", "threads", "gpu_layers"),
    *(*DeviceSettings.model_fields, *ComputeSettings.model_fields, *PositionSettings.model_fields),
    *("lora", "lora_scale", *DraftSettings.model_fields, "cache_disk", "context_shift", "debug"),
)
_FIELDS = {name: Settings.model_fields[name] for name in _SETTINGS} | {
    "smart_context": Options.model_fields["smart_context"]
}
_KOBOLDCPP = {
    "kcpp_filename": "model_file",
    "kcpp_ctxsize": "context",
    "kcpp_threads": "threads",
    "kcpp_gpulayers": "gpu_layers",
    "kcpp_blasbatchsize": "batch_tokens",
    "kcpp_tensor_split_str": "tensor_split",
    "kcpp_smartcontext": "smart_context",
    "kcpp_debugmode": "debug",
}


@dataclass(frozen=True)
class Filled:
    """Holds only what was changed, so that a model's own settings count for the rest."""

    model_file: str
    settings: dict[str, Any]
    options: dict[str, Any]

    @classmethod
    def read(cls, parameters: Mapping[str, Any]) -> "Filled":
        """United mixes keys of its own into `parameters`."""
        values = dict(parameters)
        for name in (name for name in parameters if name.startswith("kcpp_")):
            if name not in _KOBOLDCPP:
                raise InvalidRequestError(f"{name} is KoboldCpp's. `--model_parameters help` lists Corral's.")
            values[_KOBOLDCPP[name]] = parameters[name]
        if not (model_file := values.get("model_file") or next(iter(models_in(values.get("path"))), None)):
            raise InvalidRequestError("No GGUF file was chosen. Give model_file, or a folder that holds one.")
        changed = {
            name: values[name]
            for name, field in _FIELDS.items()
            if values.get(name) not in (None, "", _AUTO, field.default)
        }
        settings, options = Settings.from_keywords(changed, Options), Options.from_keywords(changed, Settings)
        return cls(str(model_file), settings.given(Settings), options.given(Options))


def models_in(place: str | None) -> list[Path]:
    """United asks about every entry of its menu, most of which are no folder."""
    if not place:
        return []
    try:
        return gguf_models([Path(place)] if Path(place).is_file() else Path(place).iterdir())
    except (OSError, ValueError):
        return []


def fields(place: str | None, sent: Mapping[str, Any]) -> list[Field]:
    """With the values that were `sent`, when United draws the form again."""
    files = [{"text": path.name, "value": str(path)} for path in models_in(place)]
    first = files[0]["value"] if files else ""
    chooser = _field("model_file", "The GGUF file to load.", "dropdown", first) | {"children": files}
    form = [chooser, *(_declared(name, field) for name, field in _FIELDS.items())]
    return [field | {"default": sent.get(field["id"], field["default"])} for field in form]


def _declared(name: str, field: FieldInfo) -> Field:
    tooltip = " ".join((field.description or "").split())
    if field.annotation is bool:
        return _field(name, tooltip, "toggle", field.default) | {"unit": "bool"}
    if choices := [choice for kind in get_args(field.annotation) for choice in _choices(kind)]:
        children = [{"text": choice, "value": choice} for choice in (_AUTO, *choices)]
        return _field(name, tooltip, "dropdown", _AUTO) | {"children": children}
    # Numbers are text too, or the page would send a mistyped one as if it were absent.
    return _field(name, tooltip, "text", _AUTO)


def _choices(kind: Any) -> tuple[str, ...]:
    return ("on", "off") if kind is bool else get_args(kind) if get_origin(kind) is Literal else ()


def _field(name: str, tooltip: str, widget: str, default: object) -> Field:
    return {
        "id": name,
        "label": name.replace("_", " ").capitalize(),
        "tooltip": tooltip,
        "uitype": widget,
        "unit": "text",
        "default": default,
        "menu_path": "",
        "extra_classes": "",
        "refresh_model_inputs": False,
    }
