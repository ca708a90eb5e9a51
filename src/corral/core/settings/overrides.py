"""Changes to a model's metadata, written `key=type:value` as in llama.cpp and LocalAI."""

import math
import re

Value = int | float | bool | str

# llama_model_kv_override holds each in 128 bytes, with a terminating zero.
_LONGEST_BYTES = 127


def parse_override(text: str) -> tuple[str, Value]:
    match = re.fullmatch(r"([\w.\-]+)=(int|float|bool|str):([^\x00]*)", text.strip(), re.ASCII)
    if not match:
        raise ValueError(f"{text!r} is not key=type:value, with a type of int, float, bool or str")
    key, kind, written = match.groups()
    if max(len(key), len(written.encode())) > _LONGEST_BYTES:
        raise ValueError(f"the key and the value of {key} may have {_LONGEST_BYTES} bytes each at most")
    try:
        return key, _value(kind, written)
    except (KeyError, ValueError):
        raise ValueError(f"{written!r} is no {kind} that {key} can take") from None


def _value(kind: str, written: str) -> Value:
    if kind == "str":
        return written
    if kind == "bool":
        return {"true": True, "false": False}[written.lower()]
    number = int(written) if kind == "int" else float(written)
    if not abs(number) < (2**32 if kind == "int" else math.inf):
        raise ValueError
    return number
