"""Drives the parser as a choice does, with a given text or with random logits in place of a model."""

# ruff: noqa: RUF001

import codecs
import json

import numpy as np

from corral.chat.output_grammar import build_output_spec
from corral.chat.output_parser import ChatOutputParser, OutputSpec
from corral.chat.reasoning import ReasoningFormat
from corral.chat.tools.formats import FORMATS
from corral.config.chat import ChatOptions
from corral.config.options import Options
from corral.core.events import CallDelta
from corral.engine.output.parser import Reasoning, joined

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


def parser(vocab, form, tools=(), *, thinking=None, opening="", options=None, **more):
    given = {key: more.pop(key) for key in ("budget_tokens", "prefill") if key in more}
    known = OutputSpec(thinking, (thinking or ReasoningFormat("<", ">")).phase_after(opening), **given)
    chat = ChatOptions(tools=tools, **more)
    return ChatOutputParser(
        build_output_spec(vocab, FORMATS.get(form, form), known, chat, Options(**options or {}))
    )


def read(reader, pieces, *, checked=False, vocab=None):
    """The reasoning, the answer and the calls. `checked`: each constraint on the way must allow the text."""
    parts = []
    for piece in pieces:
        if vocab:  # Some of llguidance's limits show only in a mask.
            reader.mask(np.zeros(vocab.size, np.float32))
        if checked and reader.constraint:
            assert reader.constraint.follow(piece), f"{piece!r} is forbidden after {joined(parts)}"
        parts += reader.push(piece)
    return summary(parts + reader.flush())


def atoms(text, vocab):
    """The smallest pieces that a model could write it in."""
    return [
        atom
        for run in vocab.split_at_controls(text)
        for atom in ([vocab.name(run)] if isinstance(run, int) else run)
    ]


def cut(atoms, places):
    return ["".join(atoms[start:end]) for start, end in zip([0, *places], [*places, None], strict=True)]


def summary(parts):
    parts = joined(parts)
    return (
        "".join(part.text for part in parts if isinstance(part, Reasoning)),
        "".join(part for part in parts if isinstance(part, str)),
        [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, CallDelta)],
    )


def babble(reader, vocab, seed):
    """Whatever the masks allow, with a liking for what closes a string or a call."""
    rng, decoder, parts = np.random.default_rng(seed), codecs.getincrementaldecoder("utf-8")("replace"), []
    liking = np.array(
        [2.5 * any(c in vocab.piece(token) for c in b'"<>]},\n') for token in range(vocab.size)]
    )
    liking[list(vocab.ends)] = 4
    closers = [
        b"</parameter>",
        b"</arg_value>",
        b'<|"|>',
        "</｜DSML｜parameter>".encode(),
        b"<|close|>argument<|sep|>",
    ]
    wishes = []
    for _ in range(4000):
        logits = (rng.gumbel(size=vocab.size) + liking).astype(np.float32)
        if not wishes and rng.random() < 0.3:
            wishes = list(vocab.spell(closers[rng.integers(len(closers))].decode()))
        if wishes:
            logits[wishes.pop(0)] += 100
        reader.mask(logits)
        if (token := int(logits.argmax())) in vocab.ends:
            break
        if reader.constraint:
            reader.constraint.accept(token)
        if token not in vocab.controls or token in reader.markers:
            parts += reader.push(decoder.decode(vocab.piece(token)))
        if reader.constraint and reader.constraint.complete:
            break
    else:
        raise AssertionError(f"The reply did not end: {joined(parts)}")
    return summary(parts + reader.flush())
