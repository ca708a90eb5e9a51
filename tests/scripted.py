"""A tiny real GGUF model that says what a test wants. Its weights are a table from the last token to the next.

A script is a cue and the phrases of a reply, each of which is one token. The chat template looks for the cues in the
last message, and ends the prompt in a token that starts the first match's script. After any token that no script
continues, the model stops if it may, and otherwise gives all tokens one logit: so once a call is open, only a schema
of constants makes the rest certain.
"""

import json
from itertools import pairwise

import gguf
import numpy as np

from tests import tiny


def call(name, **arguments):
    """Return a whole tool call as one phrase.

    Only a reply's first call can be one phrase, since no token crosses the end of a grammar.
    """
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


SCRIPTS = {
    "<tool_response>": ["It is", " sunny."],
    "Think": ["<think>", "Let me", " see.", "</think>", "Hello", " there."],
    "Look": ["I will", " look.", "<tool_call>"],
    "Ponder": ["<think>A tool", " helps.", "</think>One moment.", "<tool_call>"],
    "Compare": [call("weather", city="Oslo"), "\n<tool_call>"],
    "Ramble": ['<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "note": "'],
    "Patch": [call("apply_patch", input='+print("é")\n')],
    "": ["Hello", " there."],
}

_TEMPLATE = """\
{% macro cue(message) %}
{% for text, token, thinks in CUES if text in message.content | string %}
{% if loop.first %}{{ token }}{{ '<think></think>' if thinks and enable_thinking is false }}{% endif %}
{% endfor %}
{% endmacro %}
{% for m in messages %}<|im_start|>{{ m.role }}
{{ cue(loop.previtem) if m.role == 'assistant' and not loop.first }}\
{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{{ cue(messages[-1]) }}{% endif %}"""


def write(path, scripts=SCRIPTS, *, template=None, context=4096):
    """Write a model that follows `scripts`, and return its path.

    With a `template` of your own, the first phrase of each script must be the text that ends its prompt.
    """
    starts = {cue: [] if template else [f"<|script{i}|>"] for i, cue in enumerate(scripts)}
    table = {}
    for cue, phrases in scripts.items():
        for phrase, following in pairwise([*starts[cue], *phrases, "<|im_end|>"]):
            assert table.setdefault(phrase, following) == following, f"{phrase!r} has two continuations"
    tokens = [*tiny.TOKENS, *(phrase for phrase in table if phrase not in tiny.TOKENS)]
    if not template:
        cues = [[cue, *starts[cue], scripts[cue][0].startswith("<think>")] for cue in scripts]
        template = _TEMPLATE.replace("CUES", json.dumps(cues))

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(context)
    writer.add_embedding_length(tiny.WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(tiny.FEED_FORWARD)
    writer.add_head_count(tiny.HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template(template)
    _add_tokenizer(writer, tokens)
    for name, weights in _weights(tokens, table).items():
        writer.add_tensor(f"{name}.weight", weights.astype(np.float32))
    tiny.finish(writer)
    return path


def _weights(tokens, table):
    """Return weights that map each phrase to the next.

    The layer adds nothing. Each phrase has an embedding dimension of its own, and all other tokens share the first.
    """
    embedding, output = np.zeros((2, len(tokens), tiny.WIDTH))
    embedding[:, 0], output[tiny.IM_END, 0] = 1, 5
    for dimension, (phrase, following) in enumerate(table.items(), 1):
        embedding[tokens.index(phrase)] = np.eye(tiny.WIDTH)[dimension]
        output[tokens.index(following), dimension] = 5
        # If a grammar forbids the script, the second choice is to stop, and the third is a tool call.
        if following != "<|im_end|>":
            output[tiny.IM_END, dimension] += 2.5
        if "<tool_call>" in tokens:
            output[tokens.index("<tool_call>"), dimension] += 1.25
    layer = {f"blk.0.{name}": np.zeros(shape) for name, shape in (tiny.ATTENTION | tiny.MLP).items()}
    return {"token_embd": embedding, "output_norm": np.ones(tiny.WIDTH), "output": output} | layer


def _add_tokenizer(writer, tokens):
    def kind(token):
        if token in tiny.CONTROLS or token.startswith("<|script"):
            return gguf.TokenType.CONTROL
        if token.startswith("<0x"):
            return gguf.TokenType.BYTE
        return gguf.TokenType.NORMAL if token in tiny.WORDS else gguf.TokenType.USER_DEFINED

    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.UNKNOWN, *map(kind, tokens[1:])])
    writer.add_token_scores([float(len(token)) for token in tokens])
    writer.add_bos_token_id(tokens.index("<s>"))
    writer.add_eos_token_id(tiny.IM_END)
    writer.add_add_space_prefix(False)
