"""KoboldAI United's form for loading a model: builds its fields from `Settings`, and reads its values back."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from corral.catalog.folders import gguf_models
from corral.config.model import ComputeSettings, DeviceSettings, DraftSettings, PositionSettings, Settings
from corral.config.options import Options
from corral.core.errors import InvalidRequestError

Field = dict[str, Any]
"""United's description of one form field."""

# The value of a field that is not set. It cannot be empty, or United's command line would require the field.
_AUTO = "auto"
_SETTINGS = (
    *("context", "threads", "gpu_layers"),
    *(*DeviceSettings.model_fields, *ComputeSettings.model_fields, *PositionSettings.model_fields),
    *("lora", "lora_scale", *DraftSettings.model_fields, "cache_disk", "context_shift", "debug"),
)
_FIELDS = {name: Settings.model_fields[name] for name in _SETTINGS} | {
    "smart_context": Options.model_fields["smart_context"]
}
# The parameters of United's KoboldCpp backend, and the field that each one sets here.
_KOBOLDCPP_NAMES = {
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
class FormValues:
    """The chosen model, and the values that the user changed. The model's own settings apply to the rest."""

    model_file: str
    settings: dict[str, Any]
    options: dict[str, Any]

    @classmethod
    def read(cls, parameters: Mapping[str, Any]) -> "FormValues":
        """Validate the submitted form. Keys that United adds to `parameters` for itself are ignored."""
        values = dict(parameters)
        for name in (name for name in parameters if name.startswith("kcpp_")):
            if name not in _KOBOLDCPP_NAMES:
                raise InvalidRequestError(f"{name} is KoboldCpp's. `--model_parameters help` lists Corral's.")
            values[_KOBOLDCPP_NAMES[name]] = parameters[name]
        if not (model_file := values.get("model_file") or next(iter(models_in(values.get("path"))), None)):
            raise InvalidRequestError("No GGUF file was chosen. Give model_file, or a folder that holds one.")
        changed = {
            name: values[name]
            for name, field in _FIELDS.items()
            if values.get(name) not in (None, "", _AUTO, field.default)
        }
        settings, options = Settings.from_keywords(changed, Options), Options.from_keywords(changed, Settings)
        return cls(str(model_file), settings.given(Settings), options.given(Options))


def models_in(location: str | None) -> list[Path]:
    """Return the GGUF models at a path. United asks about every menu entry, and most are not folders."""
    if not location:
        return []
    try:
        return gguf_models([Path(location)] if Path(location).is_file() else Path(location).iterdir())
    except (OSError, ValueError):
        return []


def fields(location: str | None, sent: Mapping[str, Any]) -> list[Field]:
    """Return the form's fields. When United draws the form again, the values that it `sent` are their defaults."""
    files = [{"text": path.name, "value": str(path)} for path in models_in(location)]
    first = files[0]["value"] if files else ""
    chooser = _field("model_file", "The GGUF file to load.", "dropdown", first) | {"children": files}
    form = [chooser, *(_setting_field(name, field) for name, field in _FIELDS.items())]
    return [field | {"default": sent.get(field["id"], field["default"])} for field in form]


def _setting_field(name: str, field: FieldInfo) -> Field:
    """Return a toggle, a dropdown or a text box, according to the setting's type."""
    tooltip = " ".join((field.description or "").split())
    if field.annotation is bool:
        return _field(name, tooltip, "toggle", field.default) | {"unit": "bool"}
    if choices := [choice for kind in get_args(field.annotation) for choice in _choices(kind)]:
        children = [{"text": choice, "value": choice} for choice in (_AUTO, *choices)]
        return _field(name, tooltip, "dropdown", _AUTO) | {"children": children}
    # Numbers are text too, or the page would send a mistyped one as if it were absent.
    return _field(name, tooltip, "text", _AUTO)


def _choices(kind: Any) -> tuple[str, ...]:
    if kind is bool:
        return ("on", "off")
    return get_args(kind) if get_origin(kind) is Literal else ()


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
