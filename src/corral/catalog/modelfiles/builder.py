"""Builds a model's settings and request defaults from the keys of its files, and finds the files that they name.

Every key is accounted for: it is applied, or reported in a warning, or refused with its file and line.
"""

import difflib
import hashlib
import os
import re
from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import unquote

from pydantic import ValidationError

from corral.catalog.hub.source import RemoteSource, repository_source
from corral.catalog.modelfiles.documents import ConfigEntry, read_text
from corral.catalog.weights import sampling
from corral.catalog.weights.header import is_draft_head
from corral.catalog.weights.summary import Summary
from corral.config import backends
from corral.config.base import ConfigModel, first_cause
from corral.config.chat import ChatOptions, is_template_name
from corral.config.model import Settings
from corral.config.model_compat import ObsoleteSettings
from corral.config.options import Options
from corral.core.errors import ModelError
from corral.core.files import Stamp, stamp

D = TypeVar("D", bound=ConfigModel)

_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_URI = re.compile(r"[a-z]{2,}://|hf\.co/|github:")
_HUB_LINK = re.compile(
    r"(?:(?:huggingface|hf)://|hf\.co/)(?P<repository>[^/:]+/[^/:]+)(?:[/:](?P<file>[^@]+)(?:@main)?)?"
    r"|https://(?:huggingface|hf)\.co/(?P<page>[^/]+/[^/]+)/(?:resolve|blob)/main/(?P<link>[^?]+)(?:\?.*)?"
)


class ConfigBuilder:
    """Collects and validates the configuration of one model.

    A format's reader calls `set`, `take` or `skip` for each key. `finish` then fills in `settings` and
    `defaults`.
    """

    def __init__(self, weights: Path, summary: Summary, *, is_external: bool = False) -> None:
        self.is_external = is_external
        self.backend = backends.of_file(weights)
        self.trusts_code = False
        self.weights = weights
        self.summary = summary
        self.kind = summary.kind
        self.sampling = summary.sampling
        """The sampling defaults that came with the weights, which the keys of a model file override."""
        self.models_dirs: Sequence[Path] = ()
        """The folders in which a relative path is looked for, after the model file's own folder."""
        self.weights_in_store = False
        """Whether the weights are a download, which comes with its repository's projector."""
        self.paired = False
        """Whether `mmproj` was found beside the weights, and not named by a key."""
        self.mtp_head: Path | None = None
        """The multi-token prediction head that was found beside the weights."""
        self.settings: dict[str, Any] = {}
        self.defaults: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.unused: list[str] = []
        """Warnings about settings that llama.cpp ignores. Only listings show these; a worker reports its own."""
        self.loaded: dict[Path, Stamp] = {}
        """The stamps of the files that the worker opens: the projector, the draft model and LoRA adapters."""
        self.consulted: dict[Path, Stamp] = {}
        """The stamps of the files whose text was copied into the settings, such as templates."""
        self._given: dict[str, ConfigEntry] = {}
        self._skipped: dict[tuple[Path, str], list[ConfigEntry]] = {}

    def has(self, field: str) -> bool:
        """Return whether an entry has been set for `field`."""
        return field in self._given

    def take(self, entry: ConfigEntry, siblings: Collection[str] = ()) -> None:
        """Set the field that the entry's key names, directly or by an alias, or skip the key as unknown.

        The warning suggests the nearest field, or the nearest of `siblings`, the format's own keys.
        """
        if entry.key in _field_by_key():
            self.set(_field_by_key()[entry.key], entry)
        else:
            self.skip(entry, f"there is no such key{_hint(entry.key, tuple(siblings))}")

    def set(self, field: str, entry: ConfigEntry) -> None:
        """Give `field` the entry's value. The first value wins, except that `stop` and `overrides` accumulate."""
        first = self._given.get(field)
        if field == "external_grpc_backends":
            self.skip(entry, "a model's file never starts a program; use --external-grpc-backends")
        elif field == "mmproj" and self.weights_in_store and not find_local(entry, self.models_dirs):
            self.skip(entry, "it is not here, so only a projector that came with the weights can be used")
        elif first is None:
            self._given[field] = entry
        elif field in ("stop", "overrides"):
            self._given[field] = first.with_value([item.text() for item in first.as_list() + entry.as_list()])
        elif first.unquoted != entry.unquoted:
            where = f"line {first.line}" if first.file == entry.file else first.file.name
            self.skip(entry, f"`{first.key}` in {where} sets the same thing")

    def skip(self, entry: ConfigEntry, reason: str) -> None:
        """Record that a key has no effect. Keys with the same file and reason share one warning."""
        self._skipped.setdefault((entry.file, reason), []).append(entry)

    def read_text(self, path: Path) -> str:
        """Return a file's text, and watch the file for changes."""
        self.consulted[path] = stamp(path)
        return read_text(path)

    def read_generation_config(self, folder: Path) -> None:
        """Take the model's own sampling defaults from a checkpoint's folder, and watch their file for changes."""
        path = folder / sampling.GENERATION_CONFIG
        self.consulted[path] = stamp(path)
        self.sampling = sampling.from_generation_config(path)

    def require_file(self, entry: ConfigEntry) -> Path:
        """Return the existing file that an entry names, with a warning if it replaces a missing absolute path."""
        path = find_local(entry, self.models_dirs)
        if path is None:
            raise missing_file_error(entry)
        if _is_absolute(written := entry.text().strip()) and Path(written) != path:
            self.warnings.append(entry.message(f"names {written}, which does not exist, so {path} is used"))
        return path

    def finish(self) -> None:
        """Validate all entries, and fill in `settings`, `defaults` and `warnings`. Raises `ModelError`."""
        if self.backend == backends.TRANSFORMERS and not self.is_external:
            self._apply_checkpoint_files()
        if self._given:
            self._resolve_paths()
            self._build()
        if self.kind in ("chat", "completion"):
            self.defaults = dict(sorted((self.sampling.options | self.defaults).items()))
            self.warnings += self.sampling.warnings
        for (file, reason), entries in self._skipped.items():
            keys = ", ".join(f"`{entry.key:.80}`" for entry in entries)
            self.warnings.append(f"{file}, line {entries[0].line}: {keys} left unused: {reason}.")

    def _apply_checkpoint_files(self) -> None:
        """Resolve a checkpoint's `tokenizer` path, and read its own sampling defaults and its pooling."""
        from corral.catalog.weights import (
            checkpoints,  # Imports NumPy and gguf, which GGUF files do not need.
        )

        self.read_generation_config(self.weights.parent)
        if (entry := self._given.get("tokenizer")) and (path := find_local(entry, self.models_dirs)):
            self._given["tokenizer"] = entry.with_value(str(path))
        if (
            not self.has("pooling")
            and self.kind == "embedding"
            and (mode := checkpoints.pooling_mode(self.weights.parent))
        ):
            self.set("pooling", ConfigEntry("pooling", mode, self.weights, 1))
        # This import loads NumPy and gguf, which GGUF files do not need.
        from corral.catalog.convert import Checkpoint, read_embedding_prompts

        for name, prompt in read_embedding_prompts(Checkpoint.at(self.weights.parent)).items():
            if not self.has(name):
                self.set(name, ConfigEntry(name, prompt, self.weights, 1))

    def _build(self) -> None:
        """Split the entries into validated settings and defaults, and derive the model's backend and kind."""
        settings = self._validate(Settings)
        defaults = self._validate(Options).given(Options) | self._validate(ChatOptions).given(ChatOptions)
        self.defaults = dict(sorted(defaults.items()))
        given = sorted(settings.given(Settings).items())
        self.settings = {
            name: value for name, value in given if value or name not in ObsoleteSettings.model_fields
        }
        if self.is_external and settings.backend:
            self.backend = settings.backend
        self.unused = settings.unused() if self.backend == backends.LLAMA_CPP else []
        if settings.reranking:
            self.kind = "rerank"
        elif self.is_external and settings.embeddings and not settings.chat_template:
            self.kind = "embedding"
        elif settings.chat_template and self.kind == "completion":
            self.kind = "chat"

    def _resolve_paths(self) -> None:
        """Make the paths in the entries absolute, and replace a chat template's path by its text.

        Even a draft model must be a local file, since any other name could start a download.
        """
        given = self._given
        if (draft := given.get("draft_model")) and _names_draft_head(draft, self.models_dirs):
            self.skip(
                given.pop("draft_model"), "it is a draft head, and Corral drafts only with whole models"
            )
        for field in ("mmproj", "draft_model", "lora"):
            if entry := given.get(field):
                paths = [
                    self.require_file(item) for item in (entry.as_list() if field == "lora" else [entry])
                ]
                self.loaded |= {path: stamp(path) for path in paths}
                given[field] = entry.with_value([*map(str, paths)] if field == "lora" else str(paths[0]))
        if (entry := given.get("chat_template")) and "{" not in entry.text():
            is_built_in = is_template_name(entry.text()) and not find_local(entry, self.models_dirs)
            source = entry.text() if is_built_in else self.read_text(self.require_file(entry))
            if not source.strip():
                raise entry.error(f"names {entry.text()!r}, which is empty; save it again")
            given["chat_template"] = entry.with_value(source)
        if entry := given.get("prompt_cache_path"):
            folder = entry.file.parent / os.path.expanduser(entry.text().replace("\\", "/"))  # noqa: PTH111
            given["prompt_cache_path"] = entry.with_value(str(folder))

    def _validate(self, kind: type[D]) -> D:
        """Validate the entries that are fields of `kind`.

        Quotes in the file decide nothing: a value is a number if its field takes one, and is otherwise text.
        So the values are first tried unquoted, and those that the field wanted as text are tried again as
        text.
        """
        declared = kind.model_fields
        entries = {field: entry for field, entry in self._given.items() if field in declared}
        values = {field: entry.unquoted for field, entry in entries.items()}
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            for failure in error.errors():
                if (
                    failure["type"] in ("string_type", "tuple_type")
                    and (field := failure["loc"][0]) in entries
                ):
                    values[str(field)] = entries[str(field)].texts()
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            raise _to_model_error(error, entries) from None


def find_local(entry: ConfigEntry, models_dirs: Sequence[Path]) -> Path | None:
    """Return the existing file or folder that an entry names, or None.

    A relative path is tried in the model file's own folder, and then in each models folder. So is the file
    name of a URI, or of an absolute path that does not exist.
    """
    written = entry.text().strip().removeprefix("file://")
    names = [os.path.expanduser(written), written.replace("\\", "/")]  # noqa: PTH111 (never raises)
    if _URI.match(written):
        # These are the names under which LocalAI and KoboldCpp save a download.
        names = [_file_name(written), hashlib.md5(written.encode(), usedforsecurity=False).hexdigest()]
    elif _is_absolute(written):
        names.append(_file_name(written))
    paths = (folder / name for name in names if name for folder in (entry.file.parent, *models_dirs))
    return next(filter(os.path.exists, paths), None)


def download_source(entry: ConfigEntry, uri: str | None = None) -> RemoteSource:
    """Return the Hugging Face download for weights that `find_local` does not find, or raise `ModelError`.

    `uri` is where the model file says that the weights come from, if it says so apart from the entry.
    """
    written = (uri or entry.text()).strip()
    if link := _HUB_LINK.fullmatch(written):
        file = link["file"] or link["link"]
        origin = repository_source(link["repository"] or link["page"])
        if origin:
            return RemoteSource(origin.source, PurePosixPath(unquote(file)).name if file else None)
    if _URI.match(written) and not written.startswith("file://"):
        raise entry.error(
            "needs a download, but Corral fetches only from the main branch of a Hugging Face repository; "
            f"save the file as {entry.file.parent / _file_name(entry.text())}"
        )
    if origin := repository_source(written):
        return origin
    raise missing_file_error(entry)


def missing_file_error(entry: ConfigEntry) -> ModelError:
    return entry.error(f"names {entry.text()!r:.200}, which does not exist; correct the path")


def _names_draft_head(entry: ConfigEntry, models_dirs: Sequence[Path]) -> bool:
    path = find_local(entry, models_dirs)
    try:
        return path is not None and is_draft_head(path)
    except ModelError:  # Loading the draft model reports this error.
        return False


def _is_absolute(written: str) -> bool:
    """Return whether a path is absolute on any system: the model file may come from Windows or a container."""
    return bool(_ABSOLUTE.match(written))


def _file_name(written: str) -> str:
    """Return the last part of a path or URI, without any query or `@main`."""
    return re.split(r"[/\\]", written.partition("?")[0].removesuffix("@main"))[-1]


def _to_model_error(error: ValidationError, entries: dict[str, ConfigEntry]) -> ModelError:
    """Turn pydantic's first failure into a `ModelError` that points to the line of the key at fault."""
    failure, cause = error.errors()[0], first_cause(error)
    # A validator that compares several fields has no `loc`, so blame the first field that its message names.
    named = [entry for field, entry in entries.items() if field in (failure["loc"][:1] or cause)]
    return (named or [*entries.values()])[0].error(f"is wrong: {cause}")


@cache
def _field_by_key() -> dict[str, str]:
    """Map each name and alias to its field. Where a setting and an option share one (`num_ctx`), the setting wins."""
    kinds: list[type[ConfigModel]] = [ChatOptions, Options, Settings]
    return {name: field for kind in kinds for field, names in kind.spellings().items() for name in names}


@lru_cache(maxsize=4096)
def _hint(key: str, siblings: tuple[str, ...]) -> str:
    """Return " (did you mean ...?)" with the known key nearest to `key`, or "" if none is near."""
    nearest = difflib.get_close_matches(key[:80].lower(), [*siblings, *_field_by_key()], n=1, cutoff=0.7)
    return f" (did you mean `{nearest[0]}`?)" if nearest else ""
