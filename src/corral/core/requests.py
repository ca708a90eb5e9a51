"""What every front door turns its caller's request into. A request holds text; only a worker tokenises."""

from typing import Any

from msgspec import Struct

from corral.config.chat import ChatOptions
from corral.config.options import Options

Message = dict[str, Any]
"""A `role` and its `content`: text, or a list of texts and of `{"image": bytes or a URL}`.

An assistant's may have `reasoning_content` and `tool_calls`, and a tool's its `tool_call_id`, as OpenAI writes them.
Any other key goes to the chat template as it is.
"""


class _Data(Struct, frozen=True, tag=True):
    pass


class _Request(_Data, frozen=True, kw_only=True):
    tenant: str = ""
    """Who the request is made for. Tenants share a model fairly, and what one leaves in a worker is its own."""


class Chat(_Data, frozen=True):
    messages: list[Message]
    options: ChatOptions = ChatOptions()
    template: str | None = None
    """Jinja, in place of the model's own. It is code, so a door never passes on a client's own Jinja."""
    earlier: list[int] = []
    """The tokens of earlier turns, which go before the messages."""


class MultimodalPrompt(_Data, frozen=True):
    """Raw text, token ids and `{"image": bytes or a URL}`, end to end and with no template around them."""

    parts: list[str | int | dict[str, Any]]


class Infill(_Data, frozen=True):
    """The reply goes between `prefix` and `suffix`."""

    prefix: str
    suffix: str
    files: list[tuple[str, str]] = []
    """The name and text of each other file that the model should see."""


class Edit(_Data, frozen=True):
    """The reply is `input`, changed as the instruction says."""

    instruction: str
    input: str


Prompt = Chat | MultimodalPrompt | Infill | Edit | str | list[int]
"""Text alone is raw text, in which control tokens are parsed, and a list holds token ids."""


class Generate(_Request, frozen=True):
    """Choice `i * options.n + j` is the j-th reply to the i-th prompt."""

    prompts: list[Prompt]
    options: Options
    share_cache: bool = False
    """Whether the prefix cache may serve this request with the KV of other tenants that share it too."""
    offloadable: bool = True
    """False in bulk work, whose prompts will not come again and would only push others out of the cache."""
    use_prefix_cache: bool = True
    """False: it takes nothing from the cache, and no other request takes anything of its."""
    fallback: Options | None = None
    """A dialect's own defaults. They lie under the model's, which lie under `options`."""
    return_token_ids: bool = False
    """Fill in `Started.prompts`, `Started.texts` and `Delta.tokens`."""

    @property
    def cache_salt(self) -> str:
        """The namespace of the prefix cache. KV is reused only between requests with the same salt."""
        return "" if self.share_cache else self.tenant


class Embed(_Request, frozen=True):
    texts: list[str]
    dimensions: int | None = None
    truncate: bool = False
    normalize: bool = True


class Rerank(_Request, frozen=True):
    query: str
    documents: list[str]
    truncate: bool = False


class Tokenize(_Request, frozen=True):
    prompt: Chat | MultimodalPrompt | str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(_Request, frozen=True):
    tokens: list[int]


class Render(_Request, frozen=True):
    """A conversation as the raw text that gives the same prompt. `Detokenized` answers it."""

    prompt: Chat


class Speak(_Request, frozen=True):
    text: str
    voice: str = ""
    language: str = ""
    instructions: str = ""


class Transcribe(_Request, frozen=True):
    audio: bytes
    """A whole file, in any format that the backend reads."""
    filename: str = ""
    language: str = ""
    prompt: str = ""
    temperature: float = 0
    translate: bool = False


Request = Generate | Embed | Rerank | Tokenize | Detokenize | Render | Speak | Transcribe


def images_in(prompt: Prompt) -> list[Any]:
    """Each as it was given: bytes or a URL."""
    parts = prompt.parts if isinstance(prompt, MultimodalPrompt) else []
    if isinstance(prompt, Chat):
        contents = (message.get("content") for message in prompt.messages)
        parts = [part for content in contents if isinstance(content, list) for part in content]
    return [part["image"] for part in parts if isinstance(part, dict) and "image" in part]
