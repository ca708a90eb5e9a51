"""Converts a checkpoint's tokenizer to GGUF keys: its algorithm, its tokens and its chat templates.

The input is tokenizer.json and the files beside it that name special tokens. A tokenizer is converted only if
one of llama.cpp's splits text in the same way; there is no nearest match.
"""

import base64
import json
import re
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from gguf import TokenType

from corral.catalog.convert.checkpoint import Checkpoint, Metadata, UnconvertibleError

TokenId = Annotated[int, msgspec.Meta(ge=0)]
Stage = dict[str, Any]
"""One normalizer, pre-tokenizer, model or post-processor, as tokenizer.json writes it."""

UNIGRAM = "t5"
"""llama.cpp's name for the Unigram algorithm."""

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

_GPT2_WORDS = "GPT-2 words"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Maps (the regexes that split text into words, whether a word in the vocabulary skips the merges) to
# llama.cpp's name for that pre-tokenizer.
_PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    ((_GPT2_WORDS,), False): "gpt-2",
    ((r"\p{N}", _GPT2_WORDS), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"),), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), False): "smaug-bpe",
}
_ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}

# Maps transformers' name for each special token to GGUF's. The misspelled "seperator" is GGUF's own.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
# GGUF has room for two more end tokens than `eos`. llama.cpp stops at the known ends without being told.
_SPARE_END_ROLES = ("eot", "eom")
_KNOWN_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "</s>")
# Some models leave their turn markers unflagged, and a user's text must not be able to forge those.
_MARKER = re.compile("<[|\N{FULLWIDTH VERTICAL LINE}].+[|\N{FULLWIDTH VERTICAL LINE}]>")
# llama.cpp matches even the tokens that only pad a Unigram vocabulary, unless any other split scores better.
_UNUSED_SCORE = -1e9
_BYTE = re.compile("<0x[0-9A-F]{2}>")


def vocabulary_metadata(checkpoint: Checkpoint, size: int) -> Metadata:
    """Return all the `tokenizer.*` keys of the GGUF file, or raise `UnconvertibleError`.

    `size` is the number of rows in the model's embedding, which may be padded beyond the tokenizer's last id.
    """
    tokenizer = _read_tokenizer(checkpoint)
    algorithm = _algorithm_metadata(tokenizer, size)
    lowercases = algorithm.get("tokenizer.ggml.normalizer.lowercase")
    if checkpoint.settings("sentence_bert_config.json").get("do_lower_case") and not lowercases:
        raise UnconvertibleError("it lowercases text outside its tokenizer (sentence_bert_config.json)")

    first, last = tokenizer.wrapping_tokens()
    roles = _special_token_ids(checkpoint, tokenizer)
    tokens = _tokens(tokenizer)
    if (highest := max([*tokens, *roles.values()])) >= size:
        raise UnconvertibleError(f"its tokenizer has the id {highest}, but the model has {size} tokens")
    texts, types = zip(
        *(tokens.get(id, (f"[UNUSED_{id}]", TokenType.UNUSED)) for id in range(size)), strict=True
    )
    if len(set(texts)) < size:
        raise UnconvertibleError("two of its tokens have the same text")
    return {
        **algorithm,
        "tokenizer.ggml.tokens": list(texts),
        "tokenizer.ggml.token_type": [int(kind) for kind in types],
        "tokenizer.ggml.add_bos_token": first is not None,
        # WordPiece ends each text with the separator, which llama.cpp adds by itself.
        "tokenizer.ggml.add_eos_token": last is not None and not _is_wordpiece(tokenizer),
        **{f"tokenizer.ggml.{_ROLES.get(role, role)}_token_id": id for role, id in roles.items()},
        **_chat_template_metadata(checkpoint.chat_templates()),
    }


class _AddedToken(msgspec.Struct):
    content: str
    id: TokenId = 0
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _TokenizerModel(msgspec.Struct):
    vocab: dict[str, TokenId]
    merges: list[str | tuple[str, str]] | None = None
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _UnigramModel(msgspec.Struct):
    vocab: list[tuple[str, float]]
    unk_id: TokenId | None = None
    byte_fallback: bool = False


class _TokenizerFile(msgspec.Struct):
    model: Stage
    added_tokens: list[_AddedToken] = []
    normalizer: Stage | None = None
    pre_tokenizer: Stage | None = None
    post_processor: Stage | None = None


@dataclass(frozen=True)
class _Tokenizer:
    """A checkpoint's tokenizer, with its added tokens by id and each kind of stage as a flat list."""

    model: _TokenizerModel
    added: dict[int, _AddedToken]
    normalizers: list[Stage]
    pre_tokenizers: list[Stage]
    post_processors: list[Stage]
    settings: dict[str, Any]
    """The keys of tokenizer_config.json, over those of special_tokens_map.json."""
    unigram: _UnigramModel | None
    """The scored tokens of a Unigram tokenizer, whose `model` has only their ids."""

    def merges(self) -> list[tuple[str, str]]:
        """Return the BPE merges as pairs. Older files write each one as a string with a space in it."""
        return [m.partition(" ")[::2] if isinstance(m, str) else m for m in self.model.merges or []]

    def id_of(self, role: str) -> int | None:
        """Return the id of the token that the settings name for a role such as "eos"."""
        named = self.settings.get(f"{role}_token")
        text = named.get("content") if isinstance(named, dict) else named
        added = (id for id, token in self.added.items() if token.content == text)
        return next(added, self.model.vocab.get(text) if isinstance(text, str) else None)

    def wrapping_tokens(self) -> tuple[int | None, int | None]:
        """Return the ids that the post-processors put before and after every text, with None for no token."""
        before: list[int] = []
        after: list[int] = []
        for stage in self.post_processors:
            match stage:
                case {"type": "ByteLevel"}:
                    pass
                case {
                    "type": "BertProcessing" | "RobertaProcessing",
                    "cls": [_, int(cls)],
                    "sep": [_, int(sep)],
                }:
                    before, after = [cls, *before], [*after, sep]
                case {"type": "TemplateProcessing", "single": pieces, "special_tokens": tokens}:
                    first, last = _template_tokens(pieces, tokens)
                    before, after = first + before, after + last
                case _:
                    raise UnconvertibleError(f"llama.cpp has no post-processor {stage.get('type')}")
        if len(before) > 1 or len(after) > 1:
            raise UnconvertibleError("its tokenizer puts several tokens before or after each text")
        return next(iter(before), None), next(iter(after), None)


def _read_tokenizer(checkpoint: Checkpoint) -> _Tokenizer:
    file = checkpoint.read("tokenizer.json", _TokenizerFile)
    # The oldest files do not name their model.
    if (kind := file.model.get("type")) not in ("BPE", "WordPiece", "Unigram", None):
        raise UnconvertibleError(f"its tokenizer is {kind}, not BPE, WordPiece or Unigram")
    unigram = None
    if isinstance(file.model.get("vocab"), list):
        unigram = checkpoint.parse("tokenizer.json", file.model, _UnigramModel)
        model = _TokenizerModel({text: id for id, (text, _) in enumerate(unigram.vocab)})
    else:
        model = checkpoint.parse("tokenizer.json", file.model, _TokenizerModel)
    settings = checkpoint.settings("special_tokens_map.json") | checkpoint.settings("tokenizer_config.json")
    declared = checkpoint.parse(
        "tokenizer_config.json", settings.get("added_tokens_decoder", {}), dict[TokenId, _AddedToken]
    )
    return _Tokenizer(
        model=model,
        added={token.id: token for token in file.added_tokens} | declared,
        normalizers=_flatten_stages(file.normalizer, "normalizers"),
        pre_tokenizers=_flatten_stages(file.pre_tokenizer, "pretokenizers"),
        post_processors=_flatten_stages(file.post_processor, "processors"),
        settings=settings,
        unigram=unigram,
    )


def _template_tokens(pieces: list[Stage], tokens: dict[str, Stage]) -> tuple[list[int], list[int]]:
    """Return the ids that a TemplateProcessing stage puts before and after the text."""

    def ids(side: list[Stage]) -> list[int]:
        return [int(id) for piece in side for id in tokens[piece["SpecialToken"]["id"]]["ids"]]

    try:
        text_at = ["Sequence" in piece for piece in pieces].index(True)
        return ids(pieces[:text_at]), ids(pieces[text_at + 1 :])
    except (LookupError, TypeError, ValueError) as error:
        raise UnconvertibleError("the TemplateProcessing stage in its tokenizer.json is damaged") from error


def _flatten_stages(stage: Stage | None, list_key: str) -> list[Stage]:
    """Return a stage as a list, with each nested Sequence replaced by its members."""
    if stage is None:
        return []
    if stage.get("type") != "Sequence":
        return [stage]
    return [inner for member in stage.get(list_key, []) for inner in _flatten_stages(member, list_key)]


def _is_wordpiece(tokenizer: _Tokenizer) -> bool:
    return tokenizer.model.merges is None and not tokenizer.unigram


def _algorithm_metadata(tokenizer: _Tokenizer, size: int) -> Metadata:
    """Return the keys that select the llama.cpp tokenizer which splits text as tokenizer.json does."""
    if tokenizer.unigram:
        return _unigram_metadata(tokenizer, tokenizer.unigram, size)
    if _is_wordpiece(tokenizer):
        return _wordpiece_metadata(tokenizer)
    if tokenizer.model.continuing_subword_prefix or tokenizer.model.end_of_word_suffix:
        raise UnconvertibleError("its BPE tokenizer marks the starts or ends of words")
    for token in tokenizer.added.values():
        if token.lstrip or token.rstrip or token.single_word:
            raise UnconvertibleError(f"its token {token.content!r} sets lstrip, rstrip or single_word")
    return (
        _sentencepiece_metadata(tokenizer, size)
        if tokenizer.model.byte_fallback
        else _byte_level_metadata(tokenizer)
    )


def _wordpiece_metadata(tokenizer: _Tokenizer) -> Metadata:
    if tokenizer.pre_tokenizers != [{"type": "BertPreTokenizer"}]:
        raise _unknown_stage_error("pre-tokenizer", tokenizer.pre_tokenizers)
    if tokenizer.model.continuing_subword_prefix != "##" or None in tokenizer.wrapping_tokens():
        raise UnconvertibleError("its WordPiece tokenizer does not use ##, [CLS] and [SEP] as BERT's does")
    match tokenizer.normalizers:
        case [{"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True} as normalizer]:
            # transformers lets tokenizer_config.json overrule the normalizer.
            lowercase = bool(tokenizer.settings.get("do_lower_case", normalizer.get("lowercase")))
            strip = tokenizer.settings.get("strip_accents", normalizer.get("strip_accents"))
        case _:
            raise _unknown_stage_error("normalizer", tokenizer.normalizers)
    return {
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.normalizer.lowercase": lowercase,
        "tokenizer.ggml.normalizer.strip_accents": lowercase if strip is None else bool(strip),
    }


def _unigram_metadata(tokenizer: _Tokenizer, unigram: _UnigramModel, size: int) -> Metadata:
    """Return the keys of a tokenizer like XLM-R's, which maps characters, merges spaces and marks each word's start."""
    if unigram.byte_fallback or unigram.unk_id is None or None in tokenizer.wrapping_tokens():
        raise UnconvertibleError("its Unigram tokenizer does not use <s>, </s> and <unk> as XLM-R's does")
    *splits, marks = tokenizer.pre_tokenizers or [{}]
    marks_words = marks.get("replacement") == _SPACE and marks.get("add_prefix_space", True)
    if (
        not marks_words
        or marks.get("prepend_scheme") == "never"
        or splits not in ([], [{"type": "WhitespaceSplit"}])
    ):
        raise _unknown_stage_error("pre-tokenizer", tokenizer.pre_tokenizers)
    character_map, merges_spaces = b"", bool(splits)
    for stage in tokenizer.normalizers:
        match stage:
            case {"type": "Precompiled", "precompiled_charsmap": str(encoded)}:
                try:
                    character_map = base64.b64decode(encoded, validate=True)
                except ValueError:
                    raise UnconvertibleError(
                        "the Precompiled stage in its tokenizer.json is damaged"
                    ) from None
            case {
                "type": "Replace",
                "pattern": {"Regex": " {2,}"},
                "content": " " | "\N{LOWER ONE EIGHTH BLOCK}",
            }:
                merges_spaces = True
            case {"type": "Strip"}:
                pass
            case _:
                raise _unknown_stage_error("normalizer", [stage])
    if not (character_map and merges_spaces):  # Only the map makes llama.cpp take a newline for a space.
        raise UnconvertibleError("its Unigram tokenizer does not normalize white space as XLM-R's does")
    scores = [score for _, score in unigram.vocab]
    return {
        "tokenizer.ggml.model": UNIGRAM,
        "tokenizer.ggml.scores": scores + [_UNUSED_SCORE] * (size - len(scores)),
        "tokenizer.ggml.add_space_prefix": True,
        "tokenizer.ggml.remove_extra_whitespaces": True,
        "tokenizer.ggml.add_sep_token": True,  # A pair has two end tokens between its texts.
        "tokenizer.ggml.precompiled_charsmap": character_map,
    }


def _byte_level_metadata(tokenizer: _Tokenizer) -> Metadata:
    if tokenizer.normalizers not in ([], [{"type": "NFC"}]):
        raise _unknown_stage_error("normalizer", tokenizer.normalizers)
    stages = tokenizer.pre_tokenizers
    patterns = tuple(pattern for stage in stages if (pattern := _split_pattern(stage)))
    name = _PRE_TOKENIZERS.get((patterns, tokenizer.model.ignore_merges))
    if name is None or stages[-1].get("type") != "ByteLevel":
        raise _unknown_stage_error("pre-tokenizer", stages)
    return {**_bpe_metadata(tokenizer, name), "tokenizer.ggml.normalizer.nfc": bool(tokenizer.normalizers)}


def _split_pattern(stage: Stage) -> str | None:
    """Return the regex by which a pre-tokenizer stage splits text, or None if it does not split."""
    match stage:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return _GPT2_WORDS if stage.get("use_regex", True) else None
        case {"type": "Digits", "individual_digits": True}:
            return r"\p{N}"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
    raise _unknown_stage_error("pre-tokenizer", [stage])


def _sentencepiece_metadata(tokenizer: _Tokenizer, size: int) -> Metadata:
    vocabulary = tokenizer.model.vocab
    if any(f"<0x{byte:02X}>" not in vocabulary for byte in range(256)):
        raise UnconvertibleError("its tokenizer falls back to bytes, but lacks some of their tokens")
    scheme = _prepend_scheme(tokenizer)
    prefix: Metadata = {"tokenizer.ggml.add_space_prefix": scheme != "never"}
    if scheme == "first":
        # llama.cpp's SentencePiece puts a space after every special token. Only its BPE can leave that
        # out, and this pre-tokenizer is the one that does nothing but escape spaces and cut at newlines.
        if any("\n" in text and text.strip("\n") for text in vocabulary):
            raise UnconvertibleError("its tokenizer has tokens that join a newline to other text")
        return {
            **_bpe_metadata(tokenizer, "sarvam-moe"),
            **prefix,
            "tokenizer.ggml.metaspace.prepend_scheme": scheme,
        }

    # SentencePiece makes the token with the best score first, so an earlier merge is a higher score.
    merges = tokenizer.merges()
    ranks = {vocabulary.get(left + right): rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(id, len(merges))) for id in range(size)]
    return {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": scores, **prefix}


def _prepend_scheme(tokenizer: _Tokenizer) -> str:
    """Return which stretches of text between special tokens get a leading space: "always", "first" or "never"."""
    settings = tokenizer.settings
    if str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
        # For this class transformers goes by tokenizer_config.json, whatever tokenizer.json says.
        if not settings.get("add_prefix_space", True):
            return "never"
        return "always" if settings.get("legacy") else "first"
    stages = tokenizer.normalizers + tokenizer.pre_tokenizers
    if stages == [{"type": "Prepend", "prepend": _SPACE}, _ESCAPE_SPACES]:
        return "always"
    if stages == [_ESCAPE_SPACES]:
        return "never"
    for scheme in ("always", "first", "never"):
        if stages == [{"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}]:
            return scheme
    raise _unknown_stage_error("pre-tokenizer", stages)


def _bpe_metadata(tokenizer: _Tokenizer, pre_tokenizer: str) -> Metadata:
    if not tokenizer.model.merges:
        raise UnconvertibleError("its BPE tokenizer has no merges")
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer.merges()],
        # Left on, llama.cpp would drop spaces before punctuation when it turns tokens back into text.
        "tokenizer.ggml.clean_spaces": False,
    }


def _unknown_stage_error(role: str, stages: list[Stage]) -> UnconvertibleError:
    return UnconvertibleError(f"Corral does not know the {role} in its tokenizer.json, {json.dumps(stages)}")


class _SpecialIds(msgspec.Struct):
    """The ids of the start and end tokens in config.json or generation_config.json."""

    bos_token_id: int | None = None
    eos_token_id: list[TokenId] | TokenId | None = None

    def ends(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []


def _special_token_ids(checkpoint: Checkpoint, tokenizer: _Tokenizer) -> dict[str, int]:
    """Return the id of each special token by its role, including the further tokens that end generation."""
    roles = {role: id for role in _ROLES if (id := tokenizer.id_of(role)) is not None}
    first, last = tokenizer.wrapping_tokens()
    if first is not None:
        roles["bos"] = first
    if tokenizer.unigram:
        assert tokenizer.unigram.unk_id is not None and last is not None
        return {**roles, "unk": tokenizer.unigram.unk_id, "sep": last, "eos": last}
    if _is_wordpiece(tokenizer):
        unknown = tokenizer.model.vocab.get(tokenizer.model.unk_token or "")
        if unknown is None or last is None:
            raise UnconvertibleError("its WordPiece tokenizer has no unknown token or no separator")
        return {**roles, "unk": unknown, "sep": last}

    configs = [
        checkpoint.parse(name, checkpoint.settings(name), _SpecialIds)
        for name in ("generation_config.json", "config.json")
    ]
    named_ends = [last, roles.get("eos"), *(id for config in configs for id in config.ends())]
    ends = [id for id in dict.fromkeys(named_ends) if id is not None]
    if not ends:
        raise UnconvertibleError("it names no eos_token")
    roles["eos"] = ends[0]
    # Left unset, llama.cpp would take an arbitrary ordinary token for the start of text.
    starts = (config.bos_token_id for config in configs)
    roles.setdefault("bos", next((id for id in starts if id is not None and id >= 0), ends[0]))

    known = {id for id, token in tokenizer.added.items() if token.content in _KNOWN_ENDS}
    spare = [id for id in ends[1:] if id not in known]
    if len(spare) > len(_SPARE_END_ROLES):
        raise UnconvertibleError(f"it has more end-of-generation tokens than GGUF can name ({ends})")
    return roles | dict(zip(_SPARE_END_ROLES, spare, strict=False))


def _tokens(tokenizer: _Tokenizer) -> dict[int, tuple[str, TokenType]]:
    """Return the text and the type of each token, by its id, as llama.cpp expects them."""
    special = {tokenizer.id_of(role) for role in _ROLES} | set(tokenizer.wrapping_tokens())
    texts = {id: text for text, id in tokenizer.model.vocab.items()}
    texts |= {id: token.content for id, token in tokenizer.added.items()}

    def entry(id: int, text: str) -> tuple[str, TokenType]:
        added = tokenizer.added.get(id)
        if id in special or (added and (added.special or _MARKER.fullmatch(text))):
            return text, TokenType.CONTROL
        if added:
            return text, TokenType.USER_DEFINED
        if tokenizer.model.byte_fallback and _BYTE.fullmatch(text):
            return text, TokenType.BYTE
        if _is_wordpiece(tokenizer):
            # llama.cpp marks the pieces that start a word, where WordPiece marks those that continue one.
            text = text[2:] if text.startswith("##") and text != "##" else _SPACE + text
        return text, TokenType.NORMAL

    return {id: entry(id, text) for id, text in texts.items()}


def _chat_template_metadata(templates: dict[str, str]) -> Metadata:
    key = "tokenizer.chat_template"
    return {key if name == "default" else f"{key}.{name}": text for name, text in templates.items() if text}
