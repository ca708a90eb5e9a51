"""The tokens of each kind of input: a conversation, raw text, a text to embed, a pair to rank."""

import re

from corral.chat.chats import Chats
from corral.chat.controls import ControlText
from corral.chat.template import ChatTemplate, source_of
from corral.core.loading import Loading
from corral.core.options import Options
from corral.core.requests import Chat, Prompt
from corral.engine.pooler import Passage
from corral.engine.prompt import Tokenised
from corral.engine.reader import plain_readers
from corral.llama.model import Model


class Prompter:
    def __init__(self, model: Model, loading: Loading) -> None:
        self._model, self._vocab = model, model.vocab
        self._controls = ControlText(model.vocab)
        self._chats = Chats(model, loading, self._controls)
        self.chats = self._chats.possible
        source = loading.settings.completion_template
        self._completion = ChatTemplate(source_of(source)) if source else None

    def prompt(self, prompt: Prompt, options: Options, tenant: str = "") -> Tokenised:
        if isinstance(prompt, Chat):
            return self._chats.tokenised(prompt, options, tenant)
        if isinstance(prompt, str):
            text = self._completion.render([], {"input": prompt}) if self._completion else prompt
            prompt = self._vocab.opened(self._vocab.encode(text, parse_special=True))
        self._vocab.check(prompt)
        return Tokenised(prompt, plain_readers(options, self._vocab))

    def passage(self, text: str, cut: int = 0) -> Passage:
        """`cut` drops that many tokens from the end of the text, and keeps the special ones around it."""
        tokens = self._vocab.encode(text, add_special=True)
        end = len(tokens) - (self._vocab.adds_eos or self._vocab.is_wordpiece)
        return Passage(tokens[: end - cut] + tokens[end:])

    def pair(self, query: str, document: str, cut: int = 0) -> Passage:
        """`cut` drops that many tokens from the end of the document, unless none would be left."""
        vocab = self._vocab
        body = vocab.encode(document)
        body = body[: len(body) - cut] if cut < len(body) else body
        if template := self._model.template("rerank"):
            texts, mark = self._controls.marked(
                {"query": query, "document": vocab.decode(body) if cut else document}
            )
            fields = re.compile(r"\{(query|document)\}")
            return Passage(self._controls.encode(fields.sub(lambda field: texts[field[1]], template), mark))
        if vocab.is_wordpiece:
            opening, middle, closing = [vocab.bos], [vocab.sep], [vocab.sep]
        else:
            closing = [vocab.sep if vocab.eos is None else vocab.eos] * vocab.adds_eos
            opening, middle = [vocab.bos] * vocab.adds_bos, closing + [vocab.sep] * vocab.adds_sep
        first = [token for token in (*opening, *vocab.encode(query), *middle) if token is not None]
        return Passage([*first, *body, *(token for token in closing if token is not None)], len(first))
