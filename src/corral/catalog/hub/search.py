"""Searches Hugging Face for GGUF repositories, and finds the one that a name in Ollama's style means.

No list of models is kept. Repositories are ranked by their names, their owners and their downloads.
"""

import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from corral.catalog.filenames import QUANT
from corral.catalog.fit import Capacity, Fit, best_label
from corral.catalog.hub.repository import Hit, Repository, search_hub
from corral.catalog.labels import label_models, short_tags
from corral.catalog.names import untagged
from corral.catalog.side_files import is_projector, repository_models
from corral.catalog.weights.summary import template_abilities
from corral.core.errors import InvalidRequestError, ModelNotFoundError

_QUANTIZERS = frozenset({"bartowski", "ggml-org", "lmstudio-community", "unsloth"})
# These words of a repository's name do not make it another model than the one that is asked for.
_PLAIN_WORDS = frozenset({"gguf", "instruct", "it", "chat"})
# A size (8b, 8x7b, a3b, 16e), a version (v0.3, 3.2) or a run of letters. So `llama3.2` and `Llama-3.2` read the same.
_WORD = re.compile(r"(?<![a-z])[ae]?(?:\d+x)?\d+(?:\.\d+)?[bme](?![a-z])|v?\d+(?:\.\d+)*|[a-z]+")
_ABILITIES_BY_TASK = {
    "feature-extraction": "embedding",
    "sentence-similarity": "embedding",
    "text-ranking": "rerank",
}
# The hub has GGUF files of diffusion and speech models too, which llama.cpp does not run.
_OTHER_TASK = re.compile(r"-to-(image|video|speech|audio|3d)$|speech-recognition")
_THREADS = 8


@dataclass(frozen=True)
class Quant:
    """One of the models in a repository."""

    label: str
    """What follows the colon in the model's name. It is usually a quantization, such as Q4_K_M."""
    size_bytes: int
    """The size of the download, with all its parts and side files."""
    fit: Fit
    """Where the model would run on this machine, judged by its size."""


@dataclass(frozen=True)
class SearchResult:
    """A repository of GGUF models."""

    repository: str
    """Its name, as `owner/repo`."""
    downloads: int
    """How often it was downloaded in the last 30 days."""
    gated: bool
    """Whether a download needs the user's consent to its terms, and an `HF_TOKEN`."""
    parameters: int | None
    trained_context: int | None
    abilities: tuple[str, ...]
    """Which of "chat", "tools", "thinking", "vision", "embedding" and "rerank" the hub's description shows."""
    quants: tuple[Quant, ...]
    """Its models, smallest first."""
    best: Quant | None
    """The model that a pull with no quant takes. It is None if the repository holds unrelated models."""


def search(words: str, capacity: Capacity, limit: int = 10) -> list[SearchResult]:
    """Return up to `limit` GGUF repositories whose names have these words, best first.

    Raises `DownloadError` if the hub cannot be reached or refuses.
    """
    query = _Query(words)
    return _describe(query.ranked(query.hits())[:limit], capacity)


def best_match(name: str, capacity: Capacity) -> tuple[SearchResult, Quant] | None:
    """Return the repository and the quant that a name such as `qwen3:8b` or `llama3.2:3b-q8_0` most likely means.

    Of equally close names, a model that fits the machine comes first.
    """
    query = _Query(name)
    hits = query.ranked([hit for hit in query.hits() if query.is_named_by(hit)])[:_THREADS]
    distances = {hit.id: query.distance(hit) for hit in hits}
    matches = [(result, quant) for result in _describe(hits, capacity) if (quant := query.quant_in(result))]
    return min(
        matches, key=lambda match: (distances[match[0].repository], match[1].fit == "too large"), default=None
    )


class _Query:
    """What the user typed: words, among which may be a tag after a colon, and a quant."""

    def __init__(self, text: str) -> None:
        text = untagged(text.strip().lower()).upper()
        self._quant = next(iter(QUANT.findall(text)), "")
        self._typed = QUANT.sub("", text).lower().replace(":", " ").strip(" -").split()
        self._words = _words(" ".join(self._typed))
        if not self._words:
            raise InvalidRequestError("Give a part of a model's name to search for, such as qwen3 8b.")

    def hits(self) -> list[Hit]:
        """Ask the hub for each spelling, and keep the language models whose names have all the words."""
        first = self._typed[0]
        # The hub promises only to find a text within a name, so the first word is also tried alone.
        spellings = dict.fromkeys(
            [" ".join(self._typed), "-".join(self._words), first, "-".join(_words(first))]
        )
        with ThreadPoolExecutor(_THREADS) as pool:
            hits = {hit.id: hit for found in pool.map(search_hub, filter(None, spellings)) for hit in found}
        return [
            hit
            for hit in hits.values()
            if self._is_in(hit.id) and not _OTHER_TASK.search(hit.pipeline_tag or "")
        ]

    def _is_in(self, name: str) -> bool:
        """Return whether a name has each word. A number must be whole, so that 8b does not find 18B."""
        return all(
            word in _words(name) or word in _PLAIN_WORDS or (word.isalpha() and word in name.lower())
            for word in self._words
        )

    def is_named_by(self, hit: Hit) -> bool:
        """Return whether a repository has the model's name, the part before the colon, in one piece."""
        return f" {' '.join(_words(self._typed[0]))} " in f" {' '.join(_own_words(hit))} "

    def distance(self, hit: Hit) -> int:
        """Count the words that make a repository another model, such as `VL`, `Coder` or `abliterated`."""
        # Some quantizers put the maker's name first.
        known = {*self._words, *_PLAIN_WORDS, *_words(_base_owner(hit))}
        return sum(word.isalpha() and word not in known for word in _own_words(hit))

    def ranked(self, hits: Sequence[Hit]) -> list[Hit]:
        """Sort repositories, best first. The maker is the owner of the model that most downloads derive from."""
        bases: Counter[str] = Counter()
        for hit in hits:
            bases[_base_owner(hit)] += hit.downloads
        del bases[""]
        favored = _QUANTIZERS | {owner for owner, _ in bases.most_common(1)}
        return sorted(
            hits,
            key=lambda hit: (
                self.distance(hit),
                "conversational" not in hit.tags,
                hit.id.partition("/")[0].lower() not in favored,
                bool(hit.gated),
                -hit.downloads,
            ),
        )

    def quant_in(self, result: SearchResult) -> Quant | None:
        """Return a repository's quant that the query names, or its best if the query names none."""
        if not self._quant:
            return result.best
        by_label = {quant.label: quant for quant in result.quants}
        by_tag = {tag: by_label[label] for label in by_label for tag in (label, *short_tags(label, by_label))}
        spellings = ("F16", "FP16", "BF16") if self._quant == "FP16" else (self._quant,)
        return next(filter(None, map(by_tag.get, spellings)), None)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _own_words(hit: Hit) -> list[str]:
    """Return the words of a repository's name, without its owner and any quant."""
    return _words(QUANT.sub("", hit.id.rpartition("/")[2].upper()))


def _base_owner(hit: Hit) -> str:
    """Return the owner of the model that a repository was made from, in lower case, or "" if it names none."""
    bases = (re.fullmatch(r"base_model:(?:\w+:)?([^/]+)/.+", tag) for tag in hit.tags)
    return next((base[1].lower() for base in bases if base), "")


def _describe(hits: Sequence[Hit], capacity: Capacity) -> list[SearchResult]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(filter(None, pool.map(partial(_result, capacity=capacity), hits)))


def _result(hit: Hit, capacity: Capacity) -> SearchResult | None:
    """Describe one repository from its file list. Return None if it holds no model, or is gone."""
    try:
        repository = Repository(hit.id)
    except ModelNotFoundError:
        return None
    sizes = repository.download_sizes(label_models(repository_models(repository.files)))
    if not sizes:
        return None
    quants = {label: Quant(label, size, capacity.fit(size)) for label, size in sizes.items()}
    return SearchResult(
        repository=hit.id,
        downloads=hit.downloads,
        gated=bool(hit.gated),
        parameters=repository.header.total,
        trained_context=repository.header.context_length,
        abilities=_abilities(hit, repository),
        quants=tuple(sorted(quants.values(), key=lambda quant: quant.size_bytes)),
        best=quants.get(best_label(sizes, capacity) or ""),
    )


def _abilities(hit: Hit, repository: Repository) -> tuple[str, ...]:
    if ability := _ABILITIES_BY_TASK.get(hit.pipeline_tag or ""):
        return (ability,)
    template = repository.header.chat_template
    chat = ["chat", *sorted(template_abilities(template), reverse=True)] if template else []
    return (*chat, "vision") if any(map(is_projector, repository.files)) else tuple(chat)
