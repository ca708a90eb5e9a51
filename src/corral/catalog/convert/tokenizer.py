"""Reads tokenizer.json, and the files beside it that name special tokens."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from corral.catalog.convert.checkpoint import Checkpoint, UnconvertibleError

TokenId = Annotated[int, msgspec.Meta(ge=0)]
Stage = dict[str, Any]


class AddedToken(msgspec.Struct):
    content: str
    id: TokenId = 0
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class TokenizerModel(msgspec.Struct):
    vocab: dict[str, TokenId]
    merges: list[str | tuple[str, str]] | None = None
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _File(msgspec.Struct):
    model: Stage
    added_tokens: list[AddedToken] = []
    normalizer: Stage | None = None
    pre_tokenizer: Stage | None = None
    post_processor: Stage | None = None


@dataclass(frozen=True)
class Tokenizer:
    model: TokenizerModel
    added: dict[int, AddedToken]
    normalizers: list[Stage]
    pre_tokenizers: list[Stage]
    post_processors: list[Stage]
    settings: dict[str, Any]
    """tokenizer_config.json, over special_tokens_map.json."""

    def merges(self) -> list[tuple[str, str]]:
        return [m.partition(" ")[::2] if isinstance(m, str) else m for m in self.model.merges or []]

    def id_of(self, role: str) -> int | None:
        """The token that the settings name for a role such as "eos"."""
        named = self.settings.get(f"{role}_token")
        text = named.get("content") if isinstance(named, dict) else named
        added = (id for id, token in self.added.items() if token.content == text)
        return next(added, self.model.vocab.get(text) if isinstance(text, str) else None)

    def frame(self) -> tuple[int | None, int | None]:
        """The tokens that are put before and after every text."""
        before: list[int] = []
        after: list[int] = []
        for stage in self.post_processors:
            match stage:
                case {"type": "ByteLevel"}:
                    pass
                case {"type": "BertProcessing", "cls": [_, int(cls)], "sep": [_, int(sep)]}:
                    before, after = [cls, *before], [*after, sep]
                case {"type": "TemplateProcessing", "single": pieces, "special_tokens": tokens}:
                    first, last = _template_frame(pieces, tokens)
                    before, after = first + before, after + last
                case _:
                    raise UnconvertibleError(f"llama.cpp has no post-processor {stage.get('type')}")
        if len(before) > 1 or len(after) > 1:
            raise UnconvertibleError("its tokenizer puts several tokens before or after each text")
        return next(iter(before), None), next(iter(after), None)


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    file = checkpoint.read("tokenizer.json", _File)
    # The oldest files do not name their model.
    if (kind := file.model.get("type")) not in ("BPE", "WordPiece", None):
        raise UnconvertibleError(f"its tokenizer is {kind}, not BPE or WordPiece")
    settings = checkpoint.settings("special_tokens_map.json") | checkpoint.settings("tokenizer_config.json")
    declared = checkpoint.parse(
        "tokenizer_config.json", settings.get("added_tokens_decoder", {}), dict[TokenId, AddedToken]
    )
    return Tokenizer(
        model=checkpoint.parse("tokenizer.json", file.model, TokenizerModel),
        added={token.id: token for token in file.added_tokens} | declared,
        normalizers=_stages(file.normalizer, "normalizers"),
        pre_tokenizers=_stages(file.pre_tokenizer, "pretokenizers"),
        post_processors=_stages(file.post_processor, "processors"),
        settings=settings,
    )


def _template_frame(pieces: list[Stage], tokens: dict[str, Stage]) -> tuple[list[int], list[int]]:
    def ids(side: list[Stage]) -> list[int]:
        return [int(id) for piece in side for id in tokens[piece["SpecialToken"]["id"]]["ids"]]

    try:
        text_at = ["Sequence" in piece for piece in pieces].index(True)
        return ids(pieces[:text_at]), ids(pieces[text_at + 1 :])
    except (LookupError, TypeError, ValueError) as error:
        raise UnconvertibleError("the TemplateProcessing stage in its tokenizer.json is damaged") from error


def _stages(stage: Stage | None, list_key: str) -> list[Stage]:
    if stage is None:
        return []
    if stage.get("type") != "Sequence":
        return [stage]
    return [inner for member in stage.get(list_key, []) for inner in _stages(member, list_key)]
