"""The `request_defaults` form of LocalAI's YAML, which has a file for each endpoint of a model."""

from collections.abc import Iterable, Iterator

from corral.catalog.keys.entry import ConfigEntry

_SECTIONS = ("local_paths", "request_defaults", "x-localai-extensions")
_RENAMED = {"keep": "n_keep"}
_TEMPLATES = ("chat", "edit", "completion")


def is_one(entry: ConfigEntry) -> bool:
    return isinstance(entry.content, dict) and "registration" in entry.content


def by_model(entries: Iterable[ConfigEntry]) -> list[list[ConfigEntry]]:
    """A model has one set of defaults. The chat endpoint's come first, and so win."""
    groups: dict[str, list[ConfigEntry]] = {}
    for entry in sorted(entries, key=lambda entry: "chat" not in _registered(entry, "endpoint")):
        groups.setdefault(_registered(entry, "model") or str(entry.file), []).append(entry)
    return list(groups.values())


def keys(model: ConfigEntry) -> Iterator[ConfigEntry]:
    """The keys that say the same in the usual form."""
    endpoint = _registered(model, "endpoint")
    for entry in _flattened(model):
        if entry.key == "registration":
            yield from (item.named("name") for key, item in entry.keys().items() if key == "model")
        elif entry.key == "template":
            kind = next((kind for kind in _TEMPLATES if kind in endpoint), "completion")
            yield entry.holding({kind: entry.text()})
        elif entry.key == "roles":  # This form puts a space after the role.
            yield entry.holding({role: f"{text.text()} " for role, text in entry.keys().items()})
        else:
            yield entry.named(_RENAMED.get(entry.key, entry.key))


def _flattened(section: ConfigEntry) -> Iterator[ConfigEntry]:
    for entry in section.keys().values():
        if entry.key in _SECTIONS:
            yield from _flattened(entry)
        elif (section.key, entry.key) != ("request_defaults", "model"):  # It repeats the registered name.
            yield entry


def _registered(model: ConfigEntry, key: str) -> str:
    registration = model.content["registration"].value
    return str(registration.get(key) or "") if isinstance(registration, dict) else ""
