"""Compiles the constraints on a chat request's replies, before the request is queued."""

from dataclasses import replace

from corral.chat.lark import LarkBuilder, any_of
from corral.chat.output_parser import OutputSpec
from corral.chat.reasoning import ReasoningPhase
from corral.chat.tools.formats import ToolCallFormat, canonical_text
from corral.chat.tools.grammar import ToolCallGrammar
from corral.config.chat import ChatOptions
from corral.config.options import Options
from corral.core.vocab import Vocab
from corral.engine.structured_output.constraint import Constraint
from corral.engine.structured_output.grammars import check_of, grammar_of


def build_output_spec(
    base: OutputSpec,
    vocab: Vocab,
    tool_format: ToolCallFormat,
    *,
    chat_options: ChatOptions,
    options: Options,
    tenant: str,
) -> OutputSpec:
    """Add a request's tools and constraints to `base`.

    `base` has what the prompt decides: the reasoning format, phase and budget, and the reply prefix.
    """
    reasoning, tool_calls = base.reasoning_format, None
    markup: list[str] = []
    if tools := chat_options.callable_tools:
        parallel = chat_options.parallel_tool_calls
        tool_calls = ToolCallGrammar(vocab, tool_format, tools, tenant, parallel=parallel)
        markup += [canonical_text(tool_format.opening), tool_format.call, tool_format.closing]
        markup += vars(tool_format.arguments).values()
    if reasoning:
        markup += [
            reasoning.opening,
            *reasoning.closings,
            reasoning.answer_opening,
            *reasoning.ignored_markup,
        ]
    spec = replace(
        base,
        tool_calls=tool_calls,
        marker_tokens=frozenset(token for text in markup for token in _special_tokens(vocab, text)),
        banned_tokens=tool_call_tag_tokens(vocab, tool_format) if chat_options.tools and not tools else (),
        end_tokens=tuple(vocab.ends),
    )
    if reasoning and spec.reasoning_budget is not None:
        lark = LarkBuilder(vocab)
        closing = lark.finish(lark.literal(reasoning.closing))
        spec = replace(spec, reasoning_end_constraint=Constraint.from_lark(closing, vocab, tenant))
    grammars = {}
    if not chat_options.must_call and (grammar := grammar_of(options, vocab, tenant)):
        grammars["answer"] = grammar
        spec = replace(spec, answer_check=check_of(options, tenant))
    if tool_calls and (grammars or chat_options.must_call):
        grammars["calls"] = tool_calls.name_grammar(tool_format.opening)
    if not grammars:
        return spec
    return _constrain_answer(spec, grammars, vocab, tenant=tenant, is_json=options.json_schema is not None)


def tool_call_tag_tokens(vocab: Vocab, tool_format: ToolCallFormat) -> tuple[int, ...]:
    """Return the token that starts tool calls, so it can be banned. It is empty unless the tag is a single token."""
    tokens = vocab.encode(tool_format.tag, parse_special=True)[-1:]
    return tuple(token for token in tokens if vocab.piece(token) == tool_format.tag.encode())


def _special_tokens(vocab: Vocab, text: str) -> list[int]:
    """Return the control tokens and the user-defined tokens in a text."""
    controls = [piece for piece in vocab.split_at_controls(text) if isinstance(piece, int)]
    return [*controls, *vocab.user_defined.intersection(vocab.encode(text))]


def _constrain_answer(
    spec: OutputSpec, grammars: dict[str, str], vocab: Vocab, *, tenant: str, is_json: bool
) -> OutputSpec:
    """Require what follows the reasoning to match one of `grammars`, whose keys are "answer" and "calls"."""
    lark, reasoning = LarkBuilder(vocab), spec.reasoning_format

    def compile_from(start: str) -> Constraint:
        return Constraint.from_lark(lark.finish(start), vocab, tenant, is_json=is_json, parts=grammars)

    if not reasoning or spec.phase is ReasoningPhase.AFTER:
        constraint = compile_from(any_of(f"@{name}" for name in grammars))
        return replace(spec, initial_constraint=constraint, answer_constraint=constraint)
    openings = {"answer": lark.literal(reasoning.answer_opening), "calls": ""}
    answer = any_of(f"{openings[name]}@{name}" for name in grammars)
    return replace(
        spec,
        initial_constraint=compile_from(f'"\\n"? {lark.literal(reasoning.opening)} | {answer}'),
        answer_constraint=compile_from(rf"/\n\n?/? {answer}"),
    )
