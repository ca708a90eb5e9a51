"""A prompt far past the context is never tokenized whole, and what the model gets of it has the whole text's tokens."""

import random
from itertools import pairwise

import pytest

from corral import ContextOverflowError, Options
from corral.chat.images.processor import ImageProcessor
from corral.chat.input_processor import InputProcessor
from corral.config.load_spec import LoadSpec
from corral.config.model import Settings
from corral.core.cancellation import Cancelled, cancelled_when
from corral.core.requests import Chat, Edit, Infill, MultimodalPrompt
from corral.engine import long_texts
from corral.engine.truncation import Truncator
from corral.llama.model import Model

CONTEXT = 200
CUTTING = Options(truncate=True, max_tokens=8)
PIECES = [
    " the",
    " word",
    "s",
    " ",
    "    ",
    "\n",
    ".\n\n",
    "1234",
    "7",
    "語",
    "é",
    "🦩",
    "aaaa",
    "<|im_end|>",
]


def story(pieces, seed=0):
    return "".join(random.Random(seed).choices(PIECES, k=pieces))


def turns(count):
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": f"M{at}"} for at in range(2 * count + 1)]
    return [{"role": "system", "content": "RULES"}, *messages]


class Preparer:
    """Tokenizes and truncates prompts as a worker does, and counts the characters that reach the tokenizer."""

    def __init__(self, path):
        model = self.model = Model(path)
        spec = LoadSpec([path], "chat", None, path.parent, Settings())
        self.processor = InputProcessor(model, spec.settings, ImageProcessor(model, spec))
        self.vocab, self.encode, self.characters = model.vocab, model.vocab.encode, 0
        model.vocab.encode = self._count

    def _count(self, text, **how):
        self.characters += len(text)
        return self.encode(text, **how)

    def __call__(self, prompt, options=CUTTING, limit=CONTEXT):
        self.characters = 0
        tokenized = self.processor.tokenize_prompt(prompt, options, "", "", limit)
        self.warning, truncator = tokenized.warning, Truncator(options, self.vocab, CONTEXT, None)
        if isinstance(prompt, Chat):
            return truncator.truncate_conversation(tokenized).tokens
        return truncator.truncate_raw(truncator.add_memory(tokenized)).tokens


@pytest.fixture(scope="module")
def prepare(dense):
    return Preparer(dense)


@pytest.mark.parametrize("name", ["qwen2", "gemma-4"])
def test_the_ends_have_the_tokens_of_the_whole_text(real_vocab, name):
    vocab, runs = real_vocab(name), ["", "1" * 7001, " " * 30_001, "a" * 7001]
    for seed, run in enumerate(runs):
        text = run + story(6000, seed) + run + story(20, seed)
        middle = long_texts.middle(text, vocab, CONTEXT)
        whole, ends = (vocab.encode(one) for one in (text, text[: middle.start] + text[middle.stop :]))
        assert (ends[:CONTEXT], ends[-CONTEXT:]) == (whole[:CONTEXT], whole[-CONTEXT:])
        assert run or len(middle) > len(text) / 2


@pytest.mark.parametrize(
    "more", [{}, {"memory": "Once"}, {"memory": story(9000)}], ids=["plain", "memory", "long memory"]
)
def test_an_exact_cut_is_that_of_the_whole_prompt(prepare, more):
    options, parts = Options(formulas="koboldcpp", truncate=True, max_tokens=8, **more), []
    for seed in range(300):
        parts += [story(seed, seed), 300]
    for prompt in (story(30_000), MultimodalPrompt(parts)):
        whole = prepare(prompt, options, limit=None)
        assert prepare(prompt, options) == whole
        assert "characters of the prompt were dropped" in prepare.warning
        assert ("of the memory" in prepare.warning) == (len(options.memory) > 32 * CONTEXT)
        assert prepare.characters < 150 * CONTEXT


def test_a_growing_story_keeps_its_start_and_its_end_and_is_seldom_cut_anew(prepare):
    options, text = Options(n_keep=9, max_tokens=8), "".join(f" {at}" for at in range(4000))
    whole, ends = prepare.encode(text, add_special=True), range(10_000, 14_000, 20)
    given = [prepare(text[:end], options) for end in ends]
    for end, tokens in zip(ends, given, strict=True):
        assert CONTEXT / 2 <= len(tokens) <= CONTEXT - 8
        assert tokens == whole[:10] + whole[end + 11 - len(tokens) : end + 1]
    moves = sum(after[: len(before)] != before for before, after in pairwise(given))
    assert moves <= 4000 / 91 + 2  # One for each half of the room, and one for each jump of the dropped text.


def test_a_long_conversation_keeps_its_system_message_and_its_last_turns(prepare):
    tokens = prepare(Chat(turns(1000)))
    text = prepare.vocab.decode(tokens)
    assert text.startswith("<s><|im_start|>system\nRULES<|im_end|>\n<|im_start|>user\nM19")
    assert ("M2000" in text, len(tokens) <= CONTEXT - 8) == (True, True)
    assert "old messages were dropped" in prepare.warning
    assert prepare.characters < 150 * CONTEXT
    given = [prepare(Chat(turns(count))) for count in range(200, 230)]
    assert sum(after[:30] != before[:30] for before, after in pairwise(given)) <= 12


def test_a_huge_old_message_goes_and_all_that_follows_it_stays(prepare):
    messages = turns(3)
    messages[2] |= {"content": "word " * 10**6}
    assert (
        prepare(Chat(messages))
        == prepare.processor.tokenize_prompt(Chat([messages[0], *messages[3:]]), CUTTING, "", "").tokens
    )


HUGE = "word " * 10**6


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        (Chat([*turns(2)[:-1], {"role": "user", "content": HUGE}]), CUTTING),
        (Chat([{"role": "system", "content": HUGE}, *turns(2)[1:]]), CUTTING),
        (Chat([*turns(0), {"role": "assistant", "content": HUGE}]), Options()),
        (Infill(HUGE, ""), CUTTING),
        (Infill("", "", [("a", HUGE)]), Options()),
        (Edit("Shorten", HUGE), CUTTING),
        (HUGE, Options(truncate=True, n_keep=-1)),
        ("a", Options(truncate=False, memory=HUGE)),
        ("a", Options(negative_prompt=HUGE, guidance_scale=2)),
    ],
    ids=["last turn", "system", "partial reply", "infill", "file", "edit", "n_keep", "memory", "negative"],
)
def test_what_truncation_cannot_help_is_refused_from_its_start(prepare, prompt, options):
    with pytest.raises(ContextOverflowError, match="has about"):
        prepare(prompt, options)
    assert prepare.characters < 100_000


@pytest.mark.parametrize("prompt", [HUGE, Chat(turns(1000))], ids=["raw", "chat"])
def test_the_search_stops_when_the_client_has_left(prepare, prompt):
    with cancelled_when(lambda: True), pytest.raises(Cancelled):
        prepare(prompt)
