"""Works out, before a request is queued, what its replies may hold and the constraints that see to it."""

from dataclasses import replace

from corral.chat.lark import Lark, either
from corral.chat.output_parser import OutputSpec
from corral.chat.reasoning import Phase
from corral.chat.tools.formats import ToolCallFormat, plain
from corral.chat.tools.grammar import ToolCallGrammar
from corral.config.chat import ChatOptions
from corral.config.options import Options
from corral.core.vocab import Vocab
from corral.engine.structured_output.constraint import Constraint, grammar_of


def build_output_spec(
    vocab: Vocab,
    form: ToolCallFormat,
    known: OutputSpec,
    chat: ChatOptions,
    options: Options,
    tenant: str = "",
) -> OutputSpec:
    """`known` has the thinking, its phase and its budget, and the prefill."""
    thinking, tools = known.thinking, chat.callable_tools
    calls = ToolCallGrammar(vocab, form, tools, tenant, parallel=chat.parallel_tool_calls) if tools else None
    written = [plain(form.opening), form.call, form.closing, *vars(form.arguments).values()] if calls else []
    written += [thinking.opening, thinking.closing, thinking.answer, *thinking.silent] if thinking else []
    known = replace(
        known,
        calls=calls,
        markers=frozenset(token for text in written for token in _special_tokens(vocab, text)),
        banned=tag_token(vocab, form) if chat.tools and not calls else (),
        ends=tuple(vocab.ends),
    )
    if thinking and known.budget_tokens is not None:
        lark = Lark(vocab)
        known = replace(
            known, thinking_end=Constraint.of(lark.finish(lark.literal(thinking.closing)), vocab, tenant)
        )
    answers = {}
    if not chat.must_call and (grammar := grammar_of(options)):
        answers["answer"] = grammar
    if calls and (answers or chat.must_call):
        answers["calls"] = calls.naming_grammar(form.opening)
    return _with_answers(known, vocab, tenant, answers, options.json_schema is not None) if answers else known


def _special_tokens(vocab: Vocab, text: str) -> list[int]:
    controls = [piece for piece in vocab.split_at_controls(text) if isinstance(piece, int)]
    return [*controls, *vocab.user_defined.intersection(vocab.encode(text))]


def tag_token(vocab: Vocab, form: ToolCallFormat) -> tuple[int, ...]:
    """The format's tag, if it is a single token, which can then be forbidden."""
    tokens = vocab.encode(form.tag, parse_special=True)[-1:]
    return tuple(token for token in tokens if vocab.piece(token) == form.tag.encode())


def _with_answers(
    known: OutputSpec, vocab: Vocab, tenant: str, answers: dict[str, str], is_json: bool
) -> OutputSpec:
    """`answers` are the grammars of which one must follow the thinking."""
    lark, thinking = Lark(vocab), known.thinking

    def constraint(start: str) -> Constraint:
        return Constraint.of(lark.finish(start), vocab, tenant, is_json=is_json, parts=answers)

    if not thinking or known.phase is Phase.AFTER:
        answer = constraint(either(f"@{name}" for name in answers))
        return replace(known, first=answer, answer=answer)
    openings = {"answer": lark.literal(thinking.answer), "calls": ""}
    start = either(f"{openings[name]}@{name}" for name in answers)
    first = constraint(f'"\\n"? {lark.literal(thinking.opening)} | {start}')
    return replace(known, first=first, answer=constraint(rf"/\n\n?/? {start}"))
