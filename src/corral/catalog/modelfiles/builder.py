"""Gathers one model's settings and request defaults from the keys of its files, and accounts for every key."""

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
from corral.catalog.weights.summary import Summary
from corral.config import backends
from corral.config.base import ConfigModel, explain
from corral.config.chat import ChatOptions
from corral.config.model import Settings
from corral.config.model_compat import ObsoleteSettings
from corral.config.options import Options
from corral.core.errors import ModelError
from corral.core.files import Stamp, stamp

# MERGED: Finds what a model file refers to: one of the user's files, or a download.


_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z]:[/\\]")
_URI = re.compile(r"[a-z]{2,}://|hf\.co/|github:")
_HUB = re.compile(
    r"(?:(?:huggingface|hf)://|hf\.co/)(?P<repository>[^/:]+/[^/:]+)(?:[/:](?P<file>[^@]+)(?:@main)?)?"
    r"|https://(?:huggingface|hf)\.co/(?P<page>[^/]+/[^/]+)/(?:resolve|blob)/main/(?P<link>[^?]+)(?:\?.*)?"
)


def local(entry: ConfigEntry, folders: Sequence[Path]) -> Path | None:
    """A path counts from the model file's own folder, then from each models folder."""
    written = entry.text().strip().removeprefix("file://")
    names = [os.path.expanduser(written), written.replace("\\", "/")]  # noqa: PTH111 (never raises)
    if _URI.match(written):
        # These are the names under which LocalAI and KoboldCpp save a download.
        names = [_last_part(written), hashlib.md5(written.encode(), usedforsecurity=False).hexdigest()]
    elif is_absolute(written):
        names.append(_last_part(written))
    paths = (folder / name for name in names if name for folder in (entry.file.parent, *folders))
    return next(filter(os.path.exists, paths), None)


def is_absolute(written: str) -> bool:
    """Here or on another system: the file may come from Windows, or from inside a container."""
    return bool(_ABSOLUTE.match(written))


def download(entry: ConfigEntry, uri: str | None = None) -> RemoteSource:
    """For a file that `local` does not find. `uri` is where the model file says that it comes from."""
    written = (uri or entry.text()).strip()
    if link := _HUB.fullmatch(written):
        file = link["file"] or link["link"]
        origin = repository_source(link["repository"] or link["page"])
        if origin:
            return RemoteSource(origin.source, file and PurePosixPath(unquote(file)).name)
    if _URI.match(written) and not written.startswith("file://"):
        raise entry.fault(
            "needs a download, but Corral fetches only from the main branch of a Hugging Face repository; "
            f"save the file as {entry.file.parent / _last_part(entry.text())}"
        )
    if origin := repository_source(written):
        return origin
    raise missing(entry)


def missing(entry: ConfigEntry) -> ModelError:
    return entry.fault(f"names {entry.text()!r:.200}, which does not exist; correct the path")


def _last_part(written: str) -> str:
    return re.split(r"[/\\]", written.partition("?")[0].removesuffix("@main"))[-1]


D = TypeVar("D", bound=ConfigModel)


class ConfigBuilder:
    """A format calls `set`, `take` or `skip` for each key. `check` then fills in `settings` and `defaults`."""

    def __init__(self, weights: Path, summary: Summary, *, is_external: bool = False) -> None:
        self.is_external = is_external
        self.backend = backends.of_file(weights)
        self.trusts_code = False
        self.weights = weights
        self.summary = summary
        self.kind = summary.kind
        self.folders: Sequence[Path] = ()
        """Where a relative path may also lead."""
        self.downloaded = False
        """The weights come from the store, where their repository's projector is too."""
        self.paired = False
        self.settings: dict[str, Any] = {}
        self.defaults: dict[str, Any] = {}
        self.warnings: list[str] = []
        self.unused: list[str] = []
        """The obsolete and forwarded settings, which the worker reports by itself."""
        self.loaded: dict[Path, Stamp] = {}
        """The files that the worker opens."""
        self.consulted: dict[Path, Stamp] = {}
        """The files whose text is in the settings."""
        self._given: dict[str, ConfigEntry] = {}
        self._skipped: dict[tuple[Path, str], list[ConfigEntry]] = {}

    def has(self, field: str) -> bool:
        return field in self._given

    def take(self, entry: ConfigEntry, siblings: Collection[str] = ()) -> None:
        """For a key that should be a field's name or alias. It may also be a slip for one of `siblings`."""
        if entry.key in _fields():
            self.set(_fields()[entry.key], entry)
        else:
            self.skip(entry, f"there is no such key{_hint(entry.key, tuple(siblings))}")

    def set(self, field: str, entry: ConfigEntry) -> None:
        """The first value for a field counts, but stop strings and overrides add up."""
        first = self._given.get(field)
        if field == "external_grpc_backends":
            self.skip(entry, "a model's file never starts a program; use --external-grpc-backends")
        elif field == "mmproj" and self.downloaded and not local(entry, self.folders):
            self.skip(entry, "it is not here, so only a projector that came with the weights can be used")
        elif first is None:
            self._given[field] = entry
        elif field in ("stop", "overrides"):
            self._given[field] = first.holding([item.text() for item in first.items() + entry.items()])
        elif first.unquoted != entry.unquoted:
            where = f"line {first.line}" if first.file == entry.file else first.file.name
            self.skip(entry, f"`{first.key}` in {where} sets the same thing")

    def skip(self, entry: ConfigEntry, reason: str) -> None:
        self._skipped.setdefault((entry.file, reason), []).append(entry)

    def read(self, path: Path) -> str:
        self.consulted[path] = stamp(path)
        return read_text(path)

    def find(self, entry: ConfigEntry) -> Path:
        path = local(entry, self.folders)
        if path is None:
            raise missing(entry)
        if is_absolute(written := entry.text().strip()) and Path(written) != path:
            self.warnings.append(entry.says(f"names {written}, which does not exist, so {path} is used"))
        return path

    def check(self) -> None:
        if self.backend == backends.TRANSFORMERS and not self.is_external:
            self._read_checkpoint()
        if self._given:
            self._anchor()
            self._fill()
        for (file, reason), entries in self._skipped.items():
            keys = ", ".join(f"`{entry.key:.80}`" for entry in entries)
            self.warnings.append(f"{file}, line {entries[0].line}: {keys} left unused: {reason}.")

    def _read_checkpoint(self) -> None:
        from corral.catalog.weights import checkpoints

        if (entry := self._given.get("tokenizer")) and (path := local(entry, self.folders)):
            self._given["tokenizer"] = entry.holding(str(path))
        if (
            not self.has("pooling")
            and self.kind == "embedding"
            and (mode := checkpoints.pooling(self.weights.parent))
        ):
            self.set("pooling", ConfigEntry("pooling", mode, self.weights, 1))

    def _fill(self) -> None:
        settings = self._validate(Settings)
        defaults = self._validate(Options).given(Options) | self._validate(ChatOptions).given(ChatOptions)
        self.defaults = dict(sorted(defaults.items()))
        given = sorted(settings.given(Settings).items())
        self.settings = {
            name: value for name, value in given if value or name not in ObsoleteSettings.model_fields
        }
        self.backend = (self.is_external and settings.backend) or self.backend
        self.unused = settings.unused() if self.backend == backends.LLAMA_CPP else []
        if settings.reranking:
            self.kind = "rerank"
        elif self.is_external and settings.embeddings and not settings.chat_template:
            self.kind = "embedding"
        elif settings.chat_template and self.kind == "completion":
            self.kind = "chat"

    def _anchor(self) -> None:
        """Even a draft model must be a file here: any other name could start a download."""
        given = self._given
        for field in ("mmproj", "draft_model", "lora"):
            if entry := given.get(field):
                paths = [self.find(item) for item in (entry.items() if field == "lora" else [entry])]
                self.loaded |= {path: stamp(path) for path in paths}
                given[field] = entry.holding([*map(str, paths)] if field == "lora" else str(paths[0]))
        if (entry := given.get("chat_template")) and "{" not in entry.text():
            given["chat_template"] = entry.holding(self.read(self.find(entry)))
        if entry := given.get("prompt_cache_path"):
            folder = entry.file.parent / os.path.expanduser(entry.text().replace("\\", "/"))  # noqa: PTH111
            given["prompt_cache_path"] = entry.holding(str(folder))

    def _validate(self, kind: type[D]) -> D:
        """Quotes decide nothing: a value is a number if its field takes one, and is otherwise text."""
        declared = kind.model_fields
        entries = {field: entry for field, entry in self._given.items() if field in declared}
        values = {field: entry.unquoted for field, entry in entries.items()}
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            for fault in error.errors():
                if fault["type"] in ("string_type", "tuple_type") and (field := fault["loc"][0]) in entries:
                    values[str(field)] = entries[str(field)].texts()
        try:
            return kind.model_validate(values)
        except ValidationError as error:
            raise _fault(error, entries) from None


def _fault(error: ValidationError, entries: dict[str, ConfigEntry]) -> ModelError:
    fault = error.errors()[0]
    cause = explain([{**fault, "loc": ()}])
    named = [entry for field, entry in entries.items() if field in (fault["loc"][:1] or cause)]
    return (named or [*entries.values()])[0].fault(f"is wrong: {cause[:1].lower()}{cause[1:]}")


@cache
def _fields() -> dict[str, str]:
    """Where a setting and an option share a spelling, as with `num_ctx`, a file means the setting."""
    kinds: list[type[ConfigModel]] = [ChatOptions, Options, Settings]
    return {name: field for kind in kinds for field, names in kind.spellings().items() for name in names}


@lru_cache(maxsize=4096)
def _hint(key: str, siblings: tuple[str, ...]) -> str:
    nearest = difflib.get_close_matches(key[:80].lower(), [*siblings, *_fields()], n=1, cutoff=0.7)
    return f" (did you mean `{nearest[0]}`?)" if nearest else ""
