"""Turns each kind of input into tokens: a chat, raw text, an infill, a text to embed, or a pair to rerank.

A prompt comes with a factory for the parser of its replies, so its grammars are compiled before it is queued.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import chain
from typing import Any, Protocol

from msgspec.structs import replace

from corral.chat import shortening
from corral.chat.history import replace_unreadable
from corral.chat.images.processor import ImageProcessor
from corral.chat.output_grammar import build_output_spec, tool_call_tag_tokens
from corral.chat.output_parser import ChatOutputParser, OutputSpec
from corral.chat.reasoning import ReasoningPhase
from corral.chat.render import RenderedChat, SpecialTokenEscaper
from corral.chat.template import ChatTemplate, load_template_source
from corral.chat.template_caps import TemplateCaps
from corral.chat.tools import formats
from corral.config.model import Settings
from corral.config.options import Options
from corral.core.errors import InvalidRequestError
from corral.core.events import join_warnings
from corral.core.requests import Chat, Edit, Infill, MultimodalPrompt, Prompt
from corral.core.vocab import Vocab
from corral.engine import long_texts
from corral.engine.output.parser import OutputParser, plain_parsers
from corral.engine.pooling import PoolingInput
from corral.engine.prompt import TokenizedPrompt, TokensWithImages, concatenate, with_bos
from corral.engine.tokens import as_tokens, shared_length

_RERANK_FIELDS = re.compile(r"\{(query|document)\}")
_TRUNCATE = "Shorten it, set truncate, or raise --context."
_SHORTEN = "Shorten it, or raise --context."

Part = str | int | dict[str, Any]
"""A part of a raw prompt: text, a token id or an image."""


class ChatModel(Protocol):
    """What the input processor needs to know about a model, whichever backend runs it."""

    @property
    def vocab(self) -> Vocab: ...
    @property
    def is_recurrent(self) -> bool: ...
    @property
    def sliding_window(self) -> int: ...
    def template(self, name: str | None = None) -> str | None: ...


class InputProcessor:
    """Tokenizes the inputs of one model."""

    def __init__(self, model: ChatModel, settings: Settings, image_processor: ImageProcessor) -> None:
        self._model, self._vocab = model, model.vocab
        self._escaper = SpecialTokenEscaper(model.vocab)
        self._image_processor = image_processor
        self._chat_tokenizer = _ChatTokenizer(model, settings, self._escaper)
        setting = settings.completion_template
        self._completion_template = ChatTemplate(load_template_source(setting)) if setting else None
        self.chat_template = self._chat_tokenizer.template_source or ""
        """The Jinja source of the chat template, or an empty string if the model has none."""
        self.supports_chat = bool(self.chat_template)
        """Whether the model takes chats."""
        self.supports_images = image_processor.supports_images
        """Whether the model takes images."""

    def tokenize_prompt(
        self,
        prompt: Prompt,
        options: Options,
        tenant: str,
        cache_salt: str,
        context_length: int | None = None,
    ) -> TokenizedPrompt:
        """Tokenize a prompt for generation. `tenant` keys the grammar cache, and `cache_salt` the image cache.

        A prompt far past `context_length` is not tokenized whole. It is refused, or if the options truncate it, most of
        what would be cut is left out at once.
        """
        # Truncation renders a chat many times, and must not fetch or hash its images each time.
        tokenize_image = cache(partial(self._image_processor.tokenize, cache_salt=cache_salt))
        context = _PromptContext(options, tenant, tokenize_image, context_length)
        if options.guided:
            context.refuse_if_far_too_long(options.negative_prompt, self._vocab, can_be_cut=False)
        if isinstance(prompt, Infill):
            texts = [prompt.prefix, prompt.suffix, *chain.from_iterable(prompt.files)]
            context.refuse_if_far_too_long("".join(texts), self._vocab, can_be_cut=False)
        normalized = self._normalize(prompt)
        if isinstance(normalized, Chat):
            chat, warning = replace_unreadable(normalized, tokenize_image)
            return _with_warning(self._chat_tokenizer.tokenize(chat, context), warning)
        if isinstance(normalized, list):
            self._vocab.check(normalized)
            tokenized = TokenizedPrompt(normalized, plain_parsers(options, self._vocab, tenant))
        else:
            tokenized = self._tokenize_raw(normalized.parts, context, is_cut=not isinstance(prompt, Edit))
        return self._bound_memory(tokenized, context)

    def render_text(self, chat: Chat) -> str:
        """Render a chat as text. The BOS token is left out, since a raw prompt gets one anyway."""
        rendered = self._chat_tokenizer.render(replace_unreadable(chat, self._check_sees)[0])
        if rendered.images:
            raise InvalidRequestError("A conversation with images cannot be written as text; leave them out.")
        text = rendered.text.replace(rendered.escape_char, "")
        return text.removeprefix(self._vocab.name(self._vocab.bos)) if self._vocab.adds_bos else text

    def bound(self, texts: list[str], context_length: int, *, truncate: bool) -> list[str]:
        """Keep texts to embed or rerank from being tokenized whole, if they are far past the context.

        With `truncate` such a text loses most of what would be cut, and otherwise it is refused.
        """
        if truncate:
            return [long_texts.head(text, self._vocab, context_length) for text in texts]
        for text in texts:
            long_texts.refuse_if_far_too_long(text, self._vocab, context_length, _TRUNCATE)
        return texts

    def first_tokens(self, text: str, count: int) -> str:
        """Return the text of a text's first `count` tokens, or the text itself if it has no more."""
        tokens = self._vocab.encode(long_texts.head(text, self._vocab, count))
        return self._vocab.decode(tokens[:count]) if len(tokens) > count else text

    def tokenize_passage(self, text: str, drop_tokens: int = 0) -> PoolingInput:
        """Tokenize a text to embed. It loses its last `drop_tokens` tokens, but keeps the special ones around it."""
        tokens = self._vocab.encode(text, add_special=True)
        has_closing_token = self._vocab.adds_eos or self._vocab.is_wordpiece
        end = len(tokens) - 1 if has_closing_token else len(tokens)
        return PoolingInput(tokens[: end - drop_tokens] + tokens[end:])

    def tokenize_pair(self, query: str, document: str, drop_tokens: int = 0) -> PoolingInput:
        """Tokenize a query and a document for a reranker.

        The document loses its last `drop_tokens` tokens, unless none would be left.
        """
        vocab = self._vocab
        body = vocab.encode(document)
        if drop_tokens < len(body):
            body = body[: len(body) - drop_tokens]
        if template := self._model.template("rerank"):
            fields = {"query": query, "document": vocab.decode(body) if drop_tokens else document}
            escape_char = self._escaper.choose_escape_char(fields)
            fields = self._escaper.escape(fields, escape_char)
            text = _RERANK_FIELDS.sub(lambda field: fields[field[1]], template)
            return PoolingInput(self._escaper.encode(text, escape_char))
        if vocab.is_wordpiece:
            opening, middle, closing = [vocab.bos], [vocab.sep], [vocab.sep]
        else:
            eos = vocab.sep if vocab.eos is None else vocab.eos
            opening = [vocab.bos] if vocab.adds_bos else []
            closing = [eos] if vocab.adds_eos else []
            middle = [*closing, vocab.sep] if vocab.adds_sep else closing
        first = [token for token in (*opening, *vocab.encode(query), *middle) if token is not None]
        return PoolingInput([*first, *body, *(token for token in closing if token is not None)], len(first))

    def _check_sees(self, _source: str | bytes) -> None:
        if not self.supports_images:
            raise InvalidRequestError("This model cannot see images.")

    def _normalize(self, prompt: Prompt) -> Chat | MultimodalPrompt | list[int]:
        """Reduce a prompt to a chat, raw parts or token ids, applying the completion template if there is one."""
        template = self._completion_template
        match prompt:
            case Edit(instruction, text) if template and "instruction" in template.source:
                return MultimodalPrompt([template.render([], {"input": text, "instruction": instruction})])
            case Edit(instruction, text) if self.supports_chat:
                return Chat([{"role": "user", "content": f"{instruction}\n\n{text}"}])
            case Edit(instruction, text):
                return MultimodalPrompt([f"{instruction}\n\n{text}\n\n"])
            case Infill():
                return with_bos((_infill_tokens(prompt, self._vocab), {}), self._vocab)[0]
            case str(text):
                return MultimodalPrompt([template.render([], {"input": text}) if template else text])
            case _:
                return prompt

    def _tokenize_raw(self, parts: list[Part], context: "_PromptContext", *, is_cut: bool) -> TokenizedPrompt:
        """Tokenize a raw prompt. `is_cut` says whether it is of a kind that can be truncated."""
        vocab, options, length, warning = self._vocab, context.options, context.length, None
        takes_bos = not (parts and isinstance(parts[0], int))  # One that starts with a token id gets none.
        text = "".join(map(_as_text, parts))
        if not (length and is_cut and context.cuts_raw_text):
            context.refuse_if_far_too_long(text, vocab, can_be_cut=is_cut)
        elif middle := long_texts.middle(text, vocab, length):
            parts = [*_slice(parts, 0, middle.start), *_slice(parts, middle.stop, len(text))]
            warning = f"{len(middle)} characters of the prompt were dropped before it was tokenized."
        tokens, images = concatenate([self._tokenize_part(part, context.tokenize_image) for part in parts])
        if takes_bos:
            tokens, images = with_bos((tokens, images), vocab)
        return TokenizedPrompt(tokens, plain_parsers(options, vocab, context.tenant), images, warning=warning)

    def _bound_memory(self, prompt: TokenizedPrompt, context: "_PromptContext") -> TokenizedPrompt:
        """Keep a `memory` that is far past the context from being tokenized whole. Truncation drops its start."""
        memory = context.options.memory
        if not (context.length and context.cuts_raw_text):
            context.refuse_if_far_too_long(memory, self._vocab)
        elif start := long_texts.tail_start(memory, self._vocab, context.length):
            warning = f"{start} characters of the memory were dropped before it was tokenized."
            return _with_warning(dataclasses.replace(prompt, memory_start=start), warning)
        return prompt

    def _tokenize_part(
        self, part: Part, tokenize_image: Callable[[str | bytes], TokensWithImages]
    ) -> TokensWithImages:
        if isinstance(part, dict):
            return tokenize_image(part["image"])
        if isinstance(part, str):
            return self._vocab.encode(part, parse_special=True), {}
        self._vocab.check([part])
        return [part], {}


@dataclass(frozen=True)
class _PromptContext:
    """The parts of a request that stay the same when its prompt is truncated."""

    options: Options
    tenant: str
    """Keys the cache of compiled grammars."""
    tokenize_image: Callable[[str | bytes], TokensWithImages]
    """Has the request's cache salt bound, which keys the image cache."""
    length: int | None
    """The context length, unless the prompt may have any length."""

    @property
    def cuts_raw_text(self) -> bool:
        """Whether truncation can make a raw prompt fit."""
        return self.options.trims and 0 <= self.options.n_keep < (self.length or 0)

    def refuse_if_far_too_long(self, text: str, vocab: Vocab, *, can_be_cut: bool = True) -> None:
        if self.length:
            remedy = _TRUNCATE if can_be_cut and not self.options.trims else _SHORTEN
            long_texts.refuse_if_far_too_long(text, vocab, self.length, remedy)


class _ChatTokenizer:
    """Renders chats with the right template, tokenizes them, and prepares the parser of their replies."""

    def __init__(self, model: ChatModel, settings: Settings, escaper: SpecialTokenEscaper) -> None:
        self._vocab, self._settings, self._escaper = model.vocab, settings, escaper
        self._needs_checkpoints = model.is_recurrent or model.sliding_window > 0
        if settings.tool_format:
            formats.get_format(
                settings.tool_format
            )  # An unknown name must fail the load, and not the first chat.
        override = settings.chat_template
        self.template_source = load_template_source(override) if override else model.template()
        tool_use_source = None if override else model.template("tool_use")
        self._source_with_tools = tool_use_source or self.template_source
        self._caps_for = lru_cache(maxsize=16)(self._probe_template)

    def render(self, chat: Chat) -> RenderedChat:
        """Render a chat, with the configured system prompt unless it has its own."""
        default_source = self._source_with_tools if chat.options.tools else self.template_source
        caps = self._caps_for(chat.template or default_source)
        if self._settings.system_prompt and chat.messages[0]["role"] != "system":
            system = {"role": "system", "content": self._settings.system_prompt}
            chat = replace(chat, messages=[system, *chat.messages])
        # If the tag that starts a call can be banned, then tools that may not be called stay in the prompt, so that
        # the prefix cache still hits.
        include_tools = bool(
            chat.options.callable_tools or tool_call_tag_tokens(self._vocab, caps.tool_format)
        )
        return RenderedChat(chat, caps, self._escaper, include_tools=include_tools)

    def tokenize(self, chat: Chat, context: _PromptContext) -> TokenizedPrompt:
        """Tokenize a chat. The result also offers ever shorter versions, for a prompt that exceeds the context."""
        self._vocab.check(chat.earlier)
        rendered = self.render(chat)
        shorter = shortening.shorter_versions(chat, self._vocab)
        if not (context.options.trims and shorter):
            context.refuse_if_far_too_long(rendered.text, self._vocab)
        elif context.length and (
            recent := shortening.recent_part(rendered, shorter, self.render, self._vocab, context.length)
        ):
            dropped = len(chat.messages) - len(recent.messages)
            warning = f"{dropped} old messages were dropped before the prompt was tokenized."
            return _with_warning(self.tokenize(recent, context), warning)
        image_runs = {key: context.tokenize_image(source) for key, source in rendered.images.items()}
        encode = partial(self._encode, rendered=rendered, image_runs=image_runs, earlier=chat.earlier)
        tokens, images = encode(rendered.text)

        @cache  # The last message is usually the user's, and then both boundaries are the same.
        def boundary_after(num_messages: int) -> int:
            """Return the token position where the first messages end, or 0 if no checkpoint goes there."""
            if not self._needs_checkpoints:
                return 0
            history = encode(rendered.history(num_messages))[0]
            length = shared_length(as_tokens(history), as_tokens(tokens))
            return length if length < len(tokens) else 0  # Some templates always add the generation prompt.

        return TokenizedPrompt(
            tokens,
            self._parser_factory(chat, rendered, context),
            images,
            history_length=boundary_after(rendered.num_messages),
            last_user_boundary=boundary_after(rendered.num_messages_to_last_user),
            shorter=[partial(self._tokenize_version, version, context) for version in shorter],
            num_messages=len(chat.messages),
        )

    def _tokenize_version(self, version: shortening.Version, context: _PromptContext) -> TokenizedPrompt:
        return self.tokenize(version(), context)

    def _probe_template(self, source: str | None) -> TemplateCaps:
        if not source:
            raise InvalidRequestError(
                "This model has no chat template, so it can only continue text. "
                "Use a completion, or an instruction-tuned model."
            )
        vocab = self._vocab
        template = ChatTemplate(source, vocab.name(vocab.bos), vocab.name(vocab.eos))
        return TemplateCaps(template, self._settings.tool_format)

    def _encode(
        self,
        text: str,
        *,
        rendered: RenderedChat,
        image_runs: dict[str, TokensWithImages],
        earlier: list[int],
    ) -> TokensWithImages:
        """Tokenize rendered text after the `earlier` tokens, with each image's tokens in place of its placeholder."""
        pieces = rendered.placeholder.split(text) if image_runs else [text]
        escape_char = rendered.escape_char
        runs = [image_runs.get(piece) or (self._escaper.encode(piece, escape_char), {}) for piece in pieces]
        first_tokens = runs[0][0]
        if earlier and self._vocab.adds_bos and first_tokens[:1] == [self._vocab.bos]:
            runs[0] = first_tokens[1:], {}  # The template's BOS would land in the middle of the prompt.
        return with_bos(concatenate([(earlier, {}), *runs]), self._vocab)

    def _parser_factory(
        self, chat: Chat, rendered: RenderedChat, context: _PromptContext
    ) -> Callable[[], OutputParser]:
        """Compile the request's constraints, and return a function that makes the parser of one reply."""
        caps, reasoning_format = rendered.caps, rendered.reasoning_format
        if not (reasoning_format or chat.options.tools or rendered.reply_prefix):
            return plain_parsers(context.options, self._vocab, context.tenant)
        base = OutputSpec(
            reasoning_format=reasoning_format,
            phase=reasoning_format.phase_after(rendered.prompt) if reasoning_format else ReasoningPhase.AFTER,
            reasoning_budget=caps.reasoning_controls.budget_tokens(chat.options),
            reply_prefix=rendered.reply_prefix.replace(rendered.escape_char, ""),
        )
        spec = build_output_spec(
            base,
            self._vocab,
            caps.tool_format,
            chat_options=chat.options,
            options=context.options,
            tenant=context.tenant,
        )
        return partial(ChatOutputParser, spec)


def _with_warning(prompt: TokenizedPrompt, warning: str | None) -> TokenizedPrompt:
    return dataclasses.replace(prompt, warning=join_warnings(warning, prompt.warning))


def _as_text(part: Part) -> str:
    """Return a part's text, or one character for a token id or an image."""
    return part if isinstance(part, str) else " "


def _slice(parts: list[Part], start: int, stop: int) -> Iterator[Part]:
    """Yield what lies between two offsets in the text of `parts`."""
    offset = 0
    for part in parts:
        length = len(_as_text(part))
        if start < offset + length and offset < stop:
            yield part[max(start - offset, 0) : stop - offset] if isinstance(part, str) else part
        offset += length


def _infill_tokens(infill: Infill, vocab: Vocab) -> list[int]:
    """Lay out a fill-in-the-middle (FIM) prompt for a code model, as llama-server does."""
    fim, encode = vocab.infill, vocab.encode
    if fim.pre is None or fim.suf is None or fim.mid is None:
        raise InvalidRequestError(
            "This model has no tokens for filling in the middle. Leave out the suffix, or choose a code model."
        )
    tokens = [] if fim.rep is None else [fim.rep, *encode("myproject\n")]
    for name, text in infill.files:
        tokens += encode("\n\n--- snippet ---\n\n") if fim.sep is None else [fim.sep, *encode(f"{name}\n")]
        tokens += encode(text)
    if fim.sep is not None:
        tokens += [fim.sep, *encode("filename\n")]
    return [*tokens, fim.pre, *encode(infill.prefix), fim.suf, *encode(infill.suffix), fim.mid]
