"""From a chat request to its tokens, and to the parser of its replies."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Protocol

from msgspec.structs import replace

from corral.chat import reasoning
from corral.chat.controls import SpecialTokenEscaper
from corral.chat.images.sight import ImageProcessor
from corral.chat.output_grammar import build_output_spec, tag_token
from corral.chat.output_parser import ChatOutputParser, OutputSpec
from corral.chat.render import RenderedChat
from corral.chat.splicing import TokensWithImages, opened, spliced
from corral.chat.template import ChatTemplate, source_of
from corral.chat.template_caps import TemplateCaps
from corral.chat.tools import formats
from corral.core.errors import InvalidRequestError
from corral.core.options import Options
from corral.core.requests import Chat
from corral.core.settings import Settings
from corral.core.vocab import Vocab, one_of
from corral.engine.output.parser import OutputParser, plain_parsers
from corral.engine.prompt import TokenizedPrompt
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
        self, model: ChatModel, settings: Settings, controls: SpecialTokenEscaper, sight: ImageProcessor
    ) -> None:
        self._vocab, self._settings, self._controls = model.vocab, settings, controls
        self._checkpointed = model.is_recurrent or model.sliding_window > 0
        self._sight = sight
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

    def tokenised(self, chat: Chat, options: Options, tenant: str) -> TokenizedPrompt:
        # Trimming renders a conversation many times, and must not fetch or hash its images each time.
        return self._tokenised(chat, options, cache(partial(self._sight.look, tenant=tenant)))

    def _tokenised(self, chat: Chat, options: Options, look: Look) -> TokenizedPrompt:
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
            self._readers(chat, options, fitting, conversation),
            images,
            history_length=end_of(conversation.message_count),
            anchor=end_of(conversation.count_to_last_user),
            shorter=[
                *(partial(self._from_token, at, chat, options, look) for at in self._cuts(chat.earlier)),
                *(partial(self._from_turn, at, chat, options, look) for at in _turn_starts(chat)[1:]),
            ],
        )

    def _from_turn(self, start: int, chat: Chat, options: Options, look: Look) -> TokenizedPrompt:
        kept = [message for message in chat.messages[:start] if message["role"] == "system"]
        return self._tokenised(
            replace(chat, messages=kept + chat.messages[start:], earlier=[]), options, look
        )

    def _from_token(self, start: int, chat: Chat, options: Options, look: Look) -> TokenizedPrompt:
        return self._tokenised(replace(chat, earlier=chat.earlier[start:]), options, look)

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
        self, chat: Chat, options: Options, fitting: TemplateCaps, conversation: RenderedChat
    ) -> Callable[[], OutputParser]:
        if not (fitting.thinking or chat.options.tools or conversation.prefill):
            return plain_parsers(options, self._vocab)
        known = OutputSpec(
            fitting.thinking,
            fitting.thinking.phase_after(conversation.opening) if fitting.thinking else reasoning.Phase.AFTER,
            budget_tokens=reasoning.budget_tokens(chat.options, knows_efforts=fitting.knows_efforts),
            prefill=conversation.prefill.replace(conversation.mark, ""),
        )
        return partial(
            ChatOutputParser, build_output_spec(self._vocab, fitting.form, known, chat.options, options)
        )


def _turn_starts(chat: Chat) -> list[int]:
    roles = ["", *(message["role"] for message in chat.messages)]
    return [at for at, role in enumerate(roles[1:]) if role == "user" and roles[at] not in ("user", "tool")]
