"""The internal requests, into which every API and every method of `Engine` translates its caller's.

A request holds its text as text, since only a worker process tokenizes.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from corral.config.chat import ChatOptions
from corral.config.options import Options

Message = dict[str, Any]
"""A chat message: a `role` and its `content`, which is text or a list of texts and of `{"image": bytes or a URL}`.

A part that no model takes is `{"unsupported": its type}`. If it records something that happened, such as a web search,
it also has a `summary` for the model to read.

An assistant's message may have `reasoning_content` and `tool_calls`, and a tool's its `tool_call_id`, as OpenAI writes
them. Any other key goes to the chat template as it is.
"""


class _Data(Struct, frozen=True, tag=True):
    pass


class _Request(_Data, frozen=True, kw_only=True):
    tenant: str = ""
    """The tenant that the request is made for.

    Tenants get fair shares of a model, and what one leaves behind in a worker is kept from the others.
    """


class Chat(_Data, frozen=True):
    """A prompt that the chat template renders from messages."""

    messages: list[Message]
    options: ChatOptions = ChatOptions()
    template: str | None = None
    """A Jinja template in place of the model's own. It is code, so no API passes on a client's own Jinja."""
    earlier: list[int] = []
    """The token ids of earlier turns, which go before the messages."""
    fallback: ChatOptions | None = None
    """An API's own default options, as in `Generate`."""
    add_generation_prompt: bool = True
    """Whether the template opens the assistant's turn after the messages."""


class MultimodalPrompt(_Data, frozen=True):
    """A prompt of raw text, token ids and `{"image": bytes or a URL}`, joined with no template around them."""

    parts: list[str | int | dict[str, Any]]


class Infill(_Data, frozen=True):
    """A fill-in-the-middle prompt, whose reply goes between `prefix` and `suffix`."""

    prefix: str
    suffix: str
    files: list[tuple[str, str]] = []
    """The name and text of each other file that the model should see."""


class Edit(_Data, frozen=True):
    """A prompt whose reply is `input`, changed as `instruction` says."""

    instruction: str
    input: str


RAW_PROMPTS = (str, list, MultimodalPrompt)
"""The types of the prompts that go through no template. Only these can be truncated between any two tokens."""
Prompt = Chat | MultimodalPrompt | Infill | Edit | str | list[int]
"""Any kind of prompt. A string is raw text, in which control tokens are parsed, and a list holds token ids."""


class Generate(_Request, frozen=True):
    """A request to generate text. Choice `i * options.n + j` is the j-th reply to the i-th prompt."""

    prompts: list[Prompt]
    options: Options
    share_cache: bool = False
    """Whether the prefix cache may serve this request with the KV of other tenants that share it too."""
    offloadable: bool = True
    """Whether the request's KV may be offloaded to RAM and disk once it is evicted.

    It is off for batch files, whose prompts will not come again and would only push others out.
    """
    use_prefix_cache: bool = True
    """When off, the request reuses no cached prefix, and no other request reuses its KV."""
    fallback: Options | None = None
    """An API's own default options. The model's defaults override them, and `options` override both."""
    return_token_ids: bool = False
    """Whether to fill in `Started.prompts`, `Started.texts` and `Delta.tokens`."""
    score_endings: bool = False
    """Whether to generate nothing, and to compare the prompts from where they differ, in `Done.scores`."""

    @property
    def cache_salt(self) -> str:
        """The namespace of the prefix cache. KV is reused only between requests with the same salt."""
        return "" if self.share_cache else self.tenant


class Embed(_Request, frozen=True):
    """A request for the embedding of each text."""

    texts: list[str]
    dimensions: int | None = None
    """The number of leading dimensions to keep."""
    truncate: bool | None = None
    """Whether a text longer than the context length is cut instead of refused. None leaves that to the model file."""
    normalize: bool = True
    """Whether each vector is scaled to unit length."""
    truncate_fallback: bool = False
    """An API's own default for `truncate`, which the model file overrides."""
    input_type: str | None = None
    """Whether the texts are queries or documents, which says which of the model's prompts goes before them."""


class Rerank(_Request, frozen=True):
    """A request for the relevance score of each document to the query."""

    query: str
    documents: list[str]
    truncate: bool | None = None
    max_document_tokens: int | None = None
    """The number of tokens to which a longer document is cut, whatever the context length."""


class Tokenize(_Request, frozen=True):
    """A request for the token ids of a prompt."""

    prompt: Chat | MultimodalPrompt | str
    add_special: bool = False
    """Whether to add the tokens that the model expects around a text, such as BOS."""
    parse_special: bool = True
    """Whether the name of a control token in the text becomes that token."""
    with_pieces: bool = False


class Detokenize(_Request, frozen=True):
    """A request for the text of token ids."""

    tokens: list[int]


class Render(_Request, frozen=True):
    """A request for the raw text that gives the same prompt as a conversation. `Detokenized` answers it."""

    prompt: Chat


class Speak(_Request, frozen=True):
    """A request to turn text into speech."""

    text: str
    voice: str = ""
    language: str = ""
    instructions: str = ""


class Transcribe(_Request, frozen=True):
    """A request to turn speech into text."""

    audio: bytes
    """A whole file, in any format that the backend reads."""
    filename: str = ""
    """The audio file's name, from whose suffix some backends tell the format."""
    language: str = ""
    prompt: str = ""
    temperature: float = 0
    translate: bool = False


Request = Generate | Embed | Rerank | Tokenize | Detokenize | Render | Speak | Transcribe


def images_in(prompt: Prompt) -> list[Any]:
    """Return the prompt's images as they were given, each as bytes or a URL."""
    parts = prompt.parts if isinstance(prompt, MultimodalPrompt) else []
    if isinstance(prompt, Chat):
        contents = (message.get("content") for message in prompt.messages)
        parts = [part for content in contents if isinstance(content, list) for part in content]
    return [part["image"] for part in parts if isinstance(part, dict) and "image" in part]


def map_images(request: Request, function: Callable[[Any], object]) -> Request:
    """Return a request in which `function` has been applied to each image, as `images_in` would give it."""

    def in_parts(parts: list[Any]) -> list[Any]:
        return [
            part | {"image": function(part["image"])} if isinstance(part, dict) and "image" in part else part
            for part in parts
        ]

    def in_message(message: Message) -> Message:
        content = message.get("content")
        return message | {"content": in_parts(content)} if isinstance(content, list) else message

    def in_prompt(prompt: Any) -> Any:
        if not images_in(prompt):
            return prompt
        if isinstance(prompt, Chat):
            return replace(prompt, messages=[*map(in_message, prompt.messages)])
        return MultimodalPrompt(in_parts(prompt.parts))

    match request:
        case Generate(prompts):
            return replace(request, prompts=[*map(in_prompt, prompts)])
        case Tokenize(prompt) | Render(prompt):
            return replace(request, prompt=in_prompt(prompt))
    return request


def map_strings(data: Any, function: Callable[[str], Any]) -> Any:
    """Return a copy of JSON-like data with `function` applied to every string, keys included."""
    if isinstance(data, str):
        return function(data)
    if isinstance(data, dict):
        return {map_strings(key, function): map_strings(value, function) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [map_strings(item, function) for item in data]
    return data
