"""Reads the sampling options that a model's authors recommend, from a GGUF header or from generation_config.json.

The keys are llama.cpp's. A value that no request could have is left out with a warning, so the model still loads.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from pydantic import ValidationError

from corral.catalog.weights.header import Value
from corral.config.base import first_cause
from corral.config.options import Options

GGUF_PREFIX = "general.sampling."
GENERATION_CONFIG = "generation_config.json"

# Maps each key that follows the prefix to the option that it sets.
_OPTIONS = {
    "sequence": "samplers",
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    **{key: key for key in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{key: key for key in ("mirostat", "mirostat_tau", "mirostat_eta")},
}
# The keys that generation_config.json calls otherwise. The first name that it has counts.
_CONFIG_NAMES = {"temp": ("temperature",), "penalty_repeat": ("penalty_repeat", "repetition_penalty")}
_INT32_MAX = 2**31 - 1


class SamplingDefaults(msgspec.Struct, frozen=True):
    """A model's own defaults, under the names of their options, and a warning for each that cannot be used."""

    options: dict[str, int | float | tuple[str, ...]] = {}
    warnings: tuple[str, ...] = ()


def from_metadata(metadata: Mapping[str, Value], source: Path) -> SamplingDefaults:
    """Return the defaults in a GGUF file's metadata. Warnings name `source`."""
    options, warnings = {}, []
    for key, option in _OPTIONS.items():
        if (value := metadata.get(GGUF_PREFIX + key, "")) != "":
            try:
                options[option] = _validate(option, value)
            except ValueError as error:
                warnings.append(f"{source}: its default {option}, {value!r:.80}, is left unused: {error}.")
    return SamplingDefaults(options, tuple(warnings))


def from_generation_config(path: Path) -> SamplingDefaults:
    """Return the defaults that a checkpoint has, which are those of a GGUF file that is converted from it."""
    try:
        config = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
    except FileNotFoundError:
        return SamplingDefaults()
    except (OSError, ValueError, RecursionError) as error:
        return SamplingDefaults(warnings=(f"{path} cannot be read ({error}), so it sets no defaults.",))
    return from_metadata(to_metadata(config), path)


def to_metadata(config: Mapping[str, Any]) -> dict[str, Value]:
    """Return the GGUF metadata for the keys of a generation_config.json.

    A wrong value is kept as text, so that the converted model has the same warning as the checkpoint.
    """
    metadata: dict[str, Value] = {}
    for key, option in _OPTIONS.items():
        given = (config.get(name) for name in _CONFIG_NAMES.get(key, (key,)))
        if (value := next((each for each in given if each is not None), None)) is None:
            continue
        try:
            valid = _validate(option, value)
        except ValueError:
            valid = json.dumps(value)
        metadata[GGUF_PREFIX + key] = value if isinstance(valid, tuple) else valid
    return metadata


def _validate(option: str, value: object) -> Any:
    """Return a value as its option holds it. Raises `ValueError` with the reason if the option cannot have it."""
    if option == "samplers":
        if not isinstance(value, str):
            raise ValueError("it must be names with semicolons between them")
        value = value.split(";")
    elif isinstance(value, bool) or (isinstance(value, int | float) and abs(value) > _INT32_MAX):
        raise ValueError("it must be a number that fits 32 bits")
    elif isinstance(value, float):
        value = float(f"{value:.6g}")  # GGUF's 32-bit floats would turn 0.95 into 0.949999988.
    try:
        return getattr(Options.model_validate({option: value}), option)
    except ValidationError as error:
        raise ValueError(first_cause(error)) from None
