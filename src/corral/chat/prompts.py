"""The tokens of each kind of input: a conversation, raw text, a text to embed, a pair to rank."""

import re
from functools import cached_property

from corral.chat.controls import ControlText
from corral.chat.template import ChatTemplate
from corral.core.errors import InvalidRequestError
from corral.core.loading import Loading
from corral.core.options import Options
from corral.core.requests import Chat, Prompt
from corral.engine.constraint import Constraint
from corral.engine.pooler import Passage
from corral.engine.prompt import Tokenised
from corral.engine.reader import Reader
from corral.llama.model import Model


class Prompter:
    def __init__(self, model: Model, loading: Loading) -> None:
        self.chats = bool(model.template())
        self._model = model
        self._vocab = model.vocab
        self._controls = ControlText(model.vocab)

    @cached_property
    def _template(self) -> ChatTemplate:
        source = self._model.template()
        if not source:
            raise InvalidRequestError(
                "This model has no chat template, so it can only continue text. "
                "Use a completion, or an instruction-tuned model."
            )
        return ChatTemplate(source, self._vocab.name(self._vocab.bos), self._vocab.name(self._vocab.eos))

    def prompt(self, prompt: Prompt, options: Options) -> Tokenised:
        return Tokenised(self._tokens(prompt), lambda: Reader(Constraint.compile(options, self._vocab)))

    def _tokens(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, list):
            self._vocab.check(prompt)
            return prompt
        if isinstance(prompt, Chat):
            tokens = self._controls.encode(prompt.messages, self._template.render)
        else:
            tokens = self._vocab.encode(prompt, parse_special=True)
        bos = self._vocab.bos
        # Many templates write the opening token themselves.
        if bos is not None and tokens[:1] != [bos] and (self._vocab.adds_bos or not tokens):
            return [bos, *tokens]
        return tokens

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
            texts = {"query": query, "document": vocab.decode(body) if cut else document}
            fields = re.compile(r"\{(query|document)\}")
            return Passage(
                self._controls.encode(texts, lambda texts: fields.sub(lambda m: texts[m[1]], template))
            )
        if vocab.is_wordpiece:
            opening, middle, closing = [vocab.bos], [vocab.sep], [vocab.sep]
        else:
            closing = [vocab.sep if vocab.eos is None else vocab.eos] * vocab.adds_eos
            opening, middle = [vocab.bos] * vocab.adds_bos, closing + [vocab.sep] * vocab.adds_sep
        first = [token for token in (*opening, *vocab.encode(query), *middle) if token is not None]
        return Passage([*first, *body, *(token for token in closing if token is not None)], len(first))
