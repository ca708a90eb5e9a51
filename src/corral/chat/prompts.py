"""The tokens of each kind of input: a conversation, raw text, a text to embed, a pair to rank."""

import re
from typing import Any

from corral.chat.controls import SpecialTokenEscaper
from corral.chat.images.sight import ImageProcessor
from corral.chat.infill import infill_tokens
from corral.chat.input_processor import ChatModel, ChatTokenizer
from corral.chat.splicing import TokensWithImages, opened, spliced
from corral.chat.template import ChatTemplate, source_of
from corral.core.options import Options
from corral.core.requests import Chat, Edit, Infill, MultimodalPrompt, Prompt
from corral.core.settings import Settings
from corral.engine.output.parser import plain_parsers
from corral.engine.pooling import PoolingInput
from corral.engine.prompt import TokenizedPrompt


class InputProcessor:
    def __init__(self, model: ChatModel, settings: Settings, sight: ImageProcessor) -> None:
        self._model, self._vocab = model, model.vocab
        self._controls = SpecialTokenEscaper(model.vocab)
        self._sight = sight
        self._chats = ChatTokenizer(model, settings, self._controls, sight)
        self.chats, self.sees = bool(self._chats.source), sight.sees
        self.chat_template, self.text = self._chats.source or "", self._chats.text
        source = settings.completion_template
        self._completion = ChatTemplate(source_of(source)) if source else None

    def prompt(self, prompt: Prompt, options: Options, tenant: str = "") -> TokenizedPrompt:
        vocab = self._vocab
        match prompt:
            case Chat():
                return self._chats.tokenised(prompt, options, tenant)
            case Edit(instruction, text) if self._completion and "instruction" in self._completion.source:
                prompt = MultimodalPrompt(
                    [self._completion.render([], {"input": text, "instruction": instruction})]
                )
            case Edit(instruction, text) if self.chats:
                return self.prompt(
                    Chat([{"role": "user", "content": f"{instruction}\n\n{text}"}]), options, tenant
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
            return TokenizedPrompt(prompt, plain_parsers(options, vocab))
        tokens, images = spliced([self._part(part, tenant) for part in prompt.parts])
        if not (prompt.parts and isinstance(prompt.parts[0], int)):
            tokens, images = opened((tokens, images), vocab)
        return TokenizedPrompt(tokens, plain_parsers(options, vocab), images)

    def _part(self, part: str | int | dict[str, Any], tenant: str) -> TokensWithImages:
        if isinstance(part, dict):
            return self._sight.look(part["image"], tenant)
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
