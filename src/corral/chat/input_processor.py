"""From a chat request to its tokens, and to the parser of its replies."""

import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, Protocol

from msgspec.structs import replace

from corral.chat import reasoning
from corral.chat.images.processor import ImageProcessor
from corral.chat.output_grammar import build_output_spec, tag_token
from corral.chat.output_parser import ChatOutputParser, OutputSpec
from corral.chat.render import RenderedChat, SpecialTokenEscaper
from corral.chat.template import ChatTemplate, source_of
from corral.chat.template_caps import TemplateCaps
from corral.chat.tools import formats
from corral.config.model import Settings
from corral.config.options import Options
from corral.core.errors import InvalidRequestError
from corral.core.requests import Chat, Edit, Infill, MultimodalPrompt, Prompt
from corral.core.vocab import Vocab, one_of
from corral.engine.output.parser import OutputParser, plain_parsers
from corral.engine.pooling import PoolingInput
from corral.engine.prompt import TokenizedPrompt, TokensWithImages, opened, spliced
from corral.engine.tokens import as_tokens, shared_length


class ChatModel(Protocol):
    """What prompts need to know of a model."""

    @property
    def vocab(self) -> Vocab: ...
    @property
    def is_recurrent(self) -> bool: ...
    @property
    def sliding_window(self) -> int: ...
    def template(self, name: str | None = None) -> str | None: ...


Look = Callable[[str | bytes], TokensWithImages]


class ChatTokenizer:
    def __init__(
        self,
        model: ChatModel,
        settings: Settings,
        controls: SpecialTokenEscaper,
        image_processor: ImageProcessor,
    ) -> None:
        self._vocab, self._settings, self._controls = model.vocab, settings, controls
        self._checkpointed = model.is_recurrent or model.sliding_window > 0
        self._image_processor = image_processor
        if settings.tool_format:
            formats.named(settings.tool_format)
        given = settings.chat_template
        self.source = source_of(given) if given else model.template()
        self._source_for_tools = (not given and model.template("tool_use")) or self.source
        self._fitting = lru_cache(maxsize=16)(self._fit)

    def _fit(self, source: str | None) -> TemplateCaps:
        if not source:
            raise InvalidRequestError(
                "This model has no chat template, so it can only continue text. "
                "Use a completion, or an instruction-tuned model."
            )
        vocab = self._vocab
        return TemplateCaps(
            ChatTemplate(source, vocab.name(vocab.bos), vocab.name(vocab.eos)), self._settings.tool_format
        )

    def text(self, chat: Chat) -> str:
        """Without the opening token, which raw text is given anyway."""
        _, conversation = self._rendered(chat)
        if conversation.images:
            raise InvalidRequestError("A conversation with images cannot be written as text; leave them out.")
        text = (conversation.opening + conversation.prefill).replace(conversation.mark, "")
        return text.removeprefix(self._vocab.name(self._vocab.bos) * self._vocab.adds_bos)

    def _rendered(self, chat: Chat) -> tuple[TemplateCaps, RenderedChat]:
        own = self._source_for_tools if chat.options.tools else self.source
        fitting = self._fitting(chat.template or own)
        if self._settings.system_prompt and chat.messages[0]["role"] != "system":
            system = {"role": "system", "content": self._settings.system_prompt}
            chat = replace(chat, messages=[system, *chat.messages])
        # Tools that may not be called stay in the prompt, for the cache's sake, where a call can be forbidden.
        lists_tools = bool(chat.options.callable_tools or tag_token(self._vocab, fitting.form))
        return fitting, RenderedChat(chat, fitting, self._controls, lists_tools=lists_tools)

    def tokenised(self, chat: Chat, options: Options, tenant: str, cache_salt: str) -> TokenizedPrompt:
        # Trimming renders a conversation many times, and must not fetch or hash its images each time.
        return self._tokenised(
            chat, options, tenant, cache(partial(self._image_processor.look, cache_salt=cache_salt))
        )

    def _tokenised(self, chat: Chat, options: Options, tenant: str, look: Look) -> TokenizedPrompt:
        self._vocab.check(chat.earlier)
        fitting, conversation = self._rendered(chat)
        seen = {key: look(source) for key, source in conversation.images.items()}
        encode = partial(self._encode, mark=conversation.mark, seen=seen, earlier=chat.earlier)
        tokens, images = encode(conversation.opening + conversation.prefill)

        @cache  # As a rule the last message is the user's.
        def end_of(message_count: int) -> int:
            if not self._checkpointed:
                return 0
            history = encode(conversation.history(message_count))[0]
            length = shared_length(as_tokens(history), as_tokens(tokens))
            return length if length < len(tokens) else 0  # Some templates always open the reply.

        return TokenizedPrompt(
            tokens,
            self._readers(chat, options, tenant, fitting, conversation),
            images,
            history_length=end_of(conversation.message_count),
            last_user_boundary=end_of(conversation.count_to_last_user),
            shorter=[
                *(
                    partial(self._from_token, at, chat, options, tenant, look)
                    for at in self._cuts(chat.earlier)
                ),
                *(partial(self._from_turn, at, chat, options, tenant, look) for at in _turn_starts(chat)[1:]),
            ],
        )

    def _from_turn(
        self, start: int, chat: Chat, options: Options, tenant: str, look: Look
    ) -> TokenizedPrompt:
        kept = [message for message in chat.messages[:start] if message["role"] == "system"]
        return self._tokenised(
            replace(chat, messages=kept + chat.messages[start:], earlier=[]), options, tenant, look
        )

    def _from_token(
        self, start: int, chat: Chat, options: Options, tenant: str, look: Look
    ) -> TokenizedPrompt:
        return self._tokenised(replace(chat, earlier=chat.earlier[start:]), options, tenant, look)

    def _cuts(self, earlier: list[int]) -> list[int]:
        """After each end of a message, and after the last token."""
        return [at for at, token in enumerate(earlier, 1) if token in self._vocab.ends or at == len(earlier)]

    def _encode(
        self, text: str, mark: str, seen: dict[str, TokensWithImages], earlier: list[int]
    ) -> TokensWithImages:
        pieces = one_of(seen).split(text) if seen else [text]
        runs = [seen.get(piece) or (self._controls.encode(piece, mark), {}) for piece in pieces]
        if earlier and self._vocab.adds_bos and runs[0][0][:1] == [self._vocab.bos]:
            runs[0] = runs[0][0][1:], {}
        return opened(spliced([(earlier, {}), *runs]), self._vocab)

    def _readers(
        self, chat: Chat, options: Options, tenant: str, fitting: TemplateCaps, conversation: RenderedChat
    ) -> Callable[[], OutputParser]:
        if not (fitting.thinking or chat.options.tools or conversation.prefill):
            return plain_parsers(options, self._vocab, tenant)
        known = OutputSpec(
            fitting.thinking,
            fitting.thinking.phase_after(conversation.opening) if fitting.thinking else reasoning.Phase.AFTER,
            budget_tokens=reasoning.budget_tokens(chat.options, knows_efforts=fitting.knows_efforts),
            prefill=conversation.prefill.replace(conversation.mark, ""),
        )
        return partial(
            ChatOutputParser,
            build_output_spec(self._vocab, fitting.form, known, chat.options, options, tenant),
        )


def _turn_starts(chat: Chat) -> list[int]:
    roles = ["", *(message["role"] for message in chat.messages)]
    return [at for at, role in enumerate(roles[1:]) if role == "user" and roles[at] not in ("user", "tool")]


# MERGED: The prompt that asks a code model for the text between a prefix and a suffix, laid out as llama-server does.


def infill_tokens(infill: Infill, vocab: Vocab) -> list[int]:
    marks, plain = vocab.infill, vocab.encode
    if marks.pre is None or marks.suf is None or marks.mid is None:
        raise InvalidRequestError(
            "This model has no tokens for filling in the middle. Leave out the suffix, or choose a code model."
        )
    tokens = [] if marks.rep is None else [marks.rep, *plain("myproject\n")]
    for name, text in infill.files:
        tokens += plain("\n\n--- snippet ---\n\n") if marks.sep is None else [marks.sep, *plain(f"{name}\n")]
        tokens += plain(text)
    tokens += [] if marks.sep is None else [marks.sep, *plain("filename\n")]
    return [*tokens, marks.pre, *plain(infill.prefix), marks.suf, *plain(infill.suffix), marks.mid]


# MERGED: The tokens of each kind of input: a conversation, raw text, a text to embed, a pair to rank.


class InputProcessor:
    def __init__(self, model: ChatModel, settings: Settings, image_processor: ImageProcessor) -> None:
        self._model, self._vocab = model, model.vocab
        self._controls = SpecialTokenEscaper(model.vocab)
        self._image_processor = image_processor
        self._chats = ChatTokenizer(model, settings, self._controls, image_processor)
        self.chats, self.sees = bool(self._chats.source), image_processor.sees
        self.chat_template, self.text = self._chats.source or "", self._chats.text
        source = settings.completion_template
        self._completion = ChatTemplate(source_of(source)) if source else None

    def prompt(
        self, prompt: Prompt, options: Options, tenant: str = "", cache_salt: str = ""
    ) -> TokenizedPrompt:
        vocab = self._vocab
        match prompt:
            case Chat():
                return self._chats.tokenised(prompt, options, tenant, cache_salt)
            case Edit(instruction, text) if self._completion and "instruction" in self._completion.source:
                prompt = MultimodalPrompt(
                    [self._completion.render([], {"input": text, "instruction": instruction})]
                )
            case Edit(instruction, text) if self.chats:
                return self.prompt(
                    Chat([{"role": "user", "content": f"{instruction}\n\n{text}"}]),
                    options,
                    tenant,
                    cache_salt,
                )
            case Edit(instruction, text):
                prompt = MultimodalPrompt([f"{instruction}\n\n{text}\n\n"])
            case Infill():
                prompt = opened((infill_tokens(prompt, vocab), {}), vocab)[0]
            case str(text):
                prompt = MultimodalPrompt(
                    [self._completion.render([], {"input": text}) if self._completion else text]
                )
        if isinstance(prompt, list):
            vocab.check(prompt)
            return TokenizedPrompt(prompt, plain_parsers(options, vocab, tenant))
        tokens, images = spliced([self._part(part, cache_salt) for part in prompt.parts])
        if not (prompt.parts and isinstance(prompt.parts[0], int)):
            tokens, images = opened((tokens, images), vocab)
        return TokenizedPrompt(tokens, plain_parsers(options, vocab, tenant), images)

    def _part(self, part: str | int | dict[str, Any], cache_salt: str) -> TokensWithImages:
        if isinstance(part, dict):
            return self._image_processor.look(part["image"], cache_salt)
        if isinstance(part, str):
            return self._vocab.encode(part, parse_special=True), {}
        self._vocab.check([part])
        return [part], {}

    def passage(self, text: str, cut: int = 0) -> PoolingInput:
        """`cut` drops that many tokens from the end of the text, and keeps the special ones around it."""
        tokens = self._vocab.encode(text, add_special=True)
        end = len(tokens) - (self._vocab.adds_eos or self._vocab.is_wordpiece)
        return PoolingInput(tokens[: end - cut] + tokens[end:])

    def pair(self, query: str, document: str, cut: int = 0) -> PoolingInput:
        """`cut` drops that many tokens from the end of the document, unless none would be left."""
        vocab = self._vocab
        body = vocab.encode(document)
        body = body[: len(body) - cut] if cut < len(body) else body
        if template := self._model.template("rerank"):
            texts = {"query": query, "document": vocab.decode(body) if cut else document}
            texts = self._controls.marked(texts, mark := self._controls.mark_for(texts))
            fields = re.compile(r"\{(query|document)\}")
            return PoolingInput(
                self._controls.encode(fields.sub(lambda field: texts[field[1]], template), mark)
            )
        if vocab.is_wordpiece:
            opening, middle, closing = [vocab.bos], [vocab.sep], [vocab.sep]
        else:
            closing = [vocab.sep if vocab.eos is None else vocab.eos] * vocab.adds_eos
            opening, middle = [vocab.bos] * vocab.adds_bos, closing + [vocab.sep] * vocab.adds_sep
        first = [token for token in (*opening, *vocab.encode(query), *middle) if token is not None]
        return PoolingInput([*first, *body, *(token for token in closing if token is not None)], len(first))
