"""Drives the output parser as the engine does, with a given text or with random logits in place of a model."""

# ruff: noqa: RUF001

import codecs
import json

import numpy as np

from corral.chat.output_grammar import build_output_spec
from corral.chat.output_parser import ChatOutputParser, OutputSpec
from corral.chat.reasoning import ReasoningFormat
from corral.chat.tools.formats import FORMATS, JSON_SYNTAX
from corral.config.chat import ChatOptions
from corral.config.options import Options
from corral.core.events import CallDelta
from corral.engine.output.parser import Reasoning, merge_parts
from corral.engine.sampling.sampler import ReplyMasks, Sampler
from corral.engine.tokens import as_tokens

TAGS = [
    *(
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
        "<think>",
        "</think>",
    ),
    *(
        "[TOOL_CALLS]",
        "[ARGS]",
        "[CALL_ID]",
        "<|python_tag|>",
        "<|tool_call>",
        "<tool_call|>",
        '<|"|>',
        "｜DSML｜",
    ),
    *(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
    ),
    *("<|open|>", "<|close|>", "<|sep|>", "<｜tool▁sep｜>"),
    *(f"<｜tool▁{kind}▁{edge}｜>" for kind in ("call", "calls") for edge in ("begin", "end")),
]


def make_parser(
    vocab,
    tool_format,
    tools=(),
    *,
    reasoning=None,
    prompt="",
    reasoning_budget=None,
    reply_prefix="",
    options=None,
    **chat_options,
):
    """Return the parser of a reply to `prompt`. The format is a `ToolCallFormat` or the name of one."""
    base = OutputSpec(
        reasoning_format=reasoning,
        phase=(reasoning or ReasoningFormat("<", ">")).phase_after(prompt),
        reasoning_budget=reasoning_budget,
        reply_prefix=reply_prefix,
    )
    spec = build_output_spec(
        base,
        vocab,
        FORMATS.get(tool_format, tool_format),
        chat_options=ChatOptions(tools=tools, **chat_options),
        options=Options(**options or {}),
        tenant="",
    )
    return ChatOutputParser(spec)


def parse(parser, pieces, *, checked=False, vocab=None):
    """Return the reasoning, the answer and the tool calls. With `checked`, the constraints must allow each piece."""
    parts = []
    for piece in pieces:
        if vocab and parser.constraint:  # Some of llguidance's limits show only in a mask.
            parser.constraint.allowed_bits()
        if checked and parser.constraint:
            assert parser.constraint.follow(piece), f"{piece!r} is forbidden after {merge_parts(parts)}"
        parts += parser.push(piece)
    return summarize(parts + parser.flush())


def smallest_pieces(text, vocab):
    """Split a text into the smallest pieces that a model could write: characters and control tokens."""
    return [
        piece
        for run in vocab.split_at_controls(text)
        for piece in ([vocab.name(run)] if isinstance(run, int) else run)
    ]


def split_at(pieces, places):
    """Join the pieces into chunks that start at these indices."""
    return ["".join(pieces[start:end]) for start, end in zip([0, *places], [*places, None], strict=True)]


def summarize(parts):
    parts = merge_parts(parts)
    return (
        "".join(part.text for part in parts if isinstance(part, Reasoning)),
        "".join(part for part in parts if isinstance(part, str)),
        [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, CallDelta)],
    )


def random_reply(parser, vocab, seed):
    """Sample and parse a reply within the masks, with a bias towards tokens that close a string or a call."""
    rng, decoder, parts = np.random.default_rng(seed), codecs.getincrementaldecoder("utf-8")("replace"), []
    bias = np.array(
        [2.5 if any(c in vocab.piece(token) for c in b'"<>]},\n') else 0.0 for token in range(vocab.size)]
    )
    bias[list(vocab.ends)] = 4
    syntax = parser._spec.tool_calls.format.arguments if parser._spec.tool_calls else JSON_SYNTAX
    string_end = syntax.quote or syntax.split_pair(is_string=True)[2].strip()
    planned = []
    for _ in range(4000):
        logits = (rng.gumbel(size=vocab.size) + bias).astype(np.float32)
        if not planned and rng.random() < 0.06:
            planned = list(vocab.spell(string_end))
        if planned:
            logits[planned.pop(0)] += 100
        sampler = Sampler(Options(temperature=0), 0, 0, (), masks=ReplyMasks(parser, (), None))
        if (token := sampler.sample(logits, as_tokens(), 0)) in vocab.ends:
            break
        if parser.constraint:
            parser.constraint.accept(token)
        if token not in vocab.controls or token in parser.markers:
            parts += parser.push(decoder.decode(vocab.piece(token)))
        if parser.constraint and parser.constraint.complete:
            break
    else:
        raise AssertionError(f"The reply did not end: {merge_parts(parts)}")
    return summarize(parts + parser.flush())
