"""The samplers' names and their order, from KoboldCpp's ids or llama-server's names and letters."""

from typing import Any, Literal, get_args

Stage = Literal[
    "penalties", "dry", "top_n_sigma", "top_k", "top_a", "tfs", "typical_p", "top_p", "min_p", "xtc", "temperature"
]  # fmt: skip
USUAL_ORDER: tuple[Stage, ...] = get_args(Stage)
KOBOLD_ORDER = (6, 0, 1, 3, 4, 2, 5)

_BY_ID: dict[int, list[Stage]] = {
    0: ["top_k"],
    1: ["top_a"],
    2: ["top_p", "min_p"],
    3: ["tfs"],
    4: ["typical_p"],
    5: ["temperature", "top_n_sigma"],
    6: ["penalties"],
}
_BY_NAME: dict[str, list[Stage]] = {stage.replace("_", ""): [stage] for stage in USUAL_ORDER}
_BY_NAME |= {"typp": ["typical_p"], "typ": ["typical_p"], "typical": ["typical_p"], "nucleus": ["top_p"]}
_BY_NAME |= {"temp": ["temperature"], "tfsz": ["tfs"], "adaptivep": []}  # Adaptive-p is always last.
_BY_LETTER = {"e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "f": "tfs", "y": "typical_p"}
_BY_LETTER |= {"p": "top_p", "m": "min_p", "x": "xtc", "t": "temperature", "a": "adaptive_p"}


def sampler_stages(given: Any) -> Any:
    if isinstance(given, str):
        given = [_BY_LETTER.get(letter, letter) for letter in given]
    if not isinstance(given, list | tuple):
        return given
    order = [stage for entry in given for stage in _stages_of(entry)]
    if given and all(isinstance(entry, int) for entry in given):
        order = ["dry", *order, "xtc"]  # These have no id.
    return tuple(dict.fromkeys(order)) or USUAL_ORDER


def _stages_of(entry: object) -> list[Stage]:
    name = str(entry).lower().replace("_", "").replace("-", "")
    found = _BY_ID.get(entry) if isinstance(entry, int) else _BY_NAME.get(name)
    if found is None:
        raise ValueError(f"{entry!r} is not a sampler; give ids from 0 to 6, or {', '.join(USUAL_ORDER)}")
    return found
