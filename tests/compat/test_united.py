"""The KoboldAI United backend, driven by a stand-in for United."""

import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from corral import InvalidRequestError, ModelError, Settings
from corral.compat.united.form import FormValues
from corral.compat.united.tokenizer import Tokenizer
from tests import scripted, tiny
from tests.compat import united_stand_in
from tests.processes import has_ended, workers_of

SCRIPTS = {"list": ["1.", " Red", "\n2. Blue", " Ann:", " more"]}


@pytest.fixture(scope="module")
def plugin():
    """The names that United finds in the one-line `class.py`."""
    with pytest.MonkeyPatch.context() as patch:
        for name, module in united_stand_in.modules().items():
            patch.setitem(sys.modules, name, module)
        exec("from corral.compat.united import *", names := {})
        yield SimpleNamespace(**names)
        del sys.modules["corral.compat.united.backend"]


@pytest.fixture(autouse=True)
def state(plugin):
    sys.modules["utils"].koboldai_vars = state = SimpleNamespace()
    return state


def loaded(plugin, path, **changes):
    """Load a backend as United's command line does: with the form's defaults, and some keys of United's own."""
    backend = plugin.model_backend()
    form = backend.get_requested_parameters("NeoCustom", str(path), "")
    own = {"id": "NeoCustom", "path": str(path), "menu_path": "", "threads": "1"}
    backend.set_input_parameters({field["id"]: field["default"] for field in form} | own | changes)
    backend.load()
    return backend


@pytest.fixture(scope="module")
def random(plugin, dense):
    yield (backend := loaded(plugin, dense, context="2048"))
    backend.unload()


@pytest.fixture(scope="module")
def lister(plugin, tmp_path_factory):
    path = scripted.write(tmp_path_factory.mktemp("united") / "lists.gguf", SCRIPTS, template=tiny.CHATML)
    yield (backend := loaded(plugin, path.parent))
    backend.unload()


def test_the_package_imports_without_united():
    code = "import corral.compat.united as it; print(it.model_backend_name, it.model_backend_type)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "Corral ggml\n"


def test_a_folder_offers_its_models_and_the_settings(plugin, tmp_path):
    backend = plugin.model_backend()
    assert not any(backend.is_valid("x", place, "") for place in (None, "", str(tmp_path), "no/such/folder"))
    for name in ("b.gguf", "a-00001-of-00002.gguf", "a-00002-of-00002.gguf", "mmproj-a.gguf", "ggml-old.bin"):
        (tmp_path / name).touch()
    assert backend.is_valid("NeoCustom", str(tmp_path), "")
    fields = backend.get_requested_parameters("NeoCustom", str(tmp_path), "", parameters={"threads": "3"})
    form = {field["id"]: field for field in fields}
    assert [child["text"] for child in form["model_file"]["children"]] == ["a-00001-of-00002.gguf", "b.gguf"]
    assert form["context"]["tooltip"] == Settings.model_fields["context"].description
    assert [child["value"] for child in form["split_mode"]["children"]] == [
        "auto",
        "layer",
        "row",
        "tensor",
        "none",
    ]
    assert (form["mlock"]["uitype"], form["mlock"]["unit"]) == ("toggle", "bool")
    assert all(field["default"] != "" for field in fields)
    assert FormValues.read({name: field["default"] for name, field in form.items()}).settings == {
        "threads": 3
    }


def test_the_form_is_read_as_the_page_sends_it():
    sent = {"model_file": "a.gguf", "mmap": "off", "tensor_split": "3 1", "drafts": False, "gpu_layers": 0}
    values = FormValues.read(sent | {"kcpp_ctxsize": 512, "kcpp_smartcontext": True, "plugin": "Corral"})
    assert values.settings == {
        "mmap": False,
        "tensor_split": (3, 1),
        "drafts": False,
        "gpu_layers": 0,
        "context": 512,
    }
    assert values.options == {"smart_context": True}
    for name, value in (("threads", "many"), ("kcpp_accelerator", 2), ("model_file", "")):
        with pytest.raises(InvalidRequestError, match=name):
            FormValues.read(sent | {name: value})


def test_loading_reports_progress_and_unloading_ends_the_process(plugin, dense, state):
    before = workers_of()
    backend = loaded(plugin, dense)
    assert (backend.model_name, state.loaded_layers, state.total_layers) == ("dense", 100, 100)
    (worker,) = set(workers_of()) - set(before)
    state.tokenizer = backend.tokenizer
    backend.unload()
    backend.unload()
    assert has_ended(worker)
    assert state.tokenizer is None
    with pytest.raises(InvalidRequestError, match="No model is loaded"):
        backend._raw_generate([], 1, None)


def test_a_damaged_file_raises_instead_of_hanging(plugin, tmp_path):
    (tmp_path / "bad.gguf").write_text("no model")
    with pytest.raises(ModelError, match=r"bad\.gguf"):
        loaded(plugin, tmp_path)


def test_sentences_that_are_encoded_apart_join_to_the_story(random, engine, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf.GGUFWriter, "add_add_space_prefix", lambda *_: None)
    spacing = Tokenizer(engine, str(tiny.write(tmp_path / "spacing.gguf")))
    sentences = ["red.", " green é.\n", "", "\n\nblue ", "  a"]
    for tokenizer in (random.tokenizer, spacing):
        tokens = [token for sentence in sentences for token in tokenizer.encode(sentence)]
        assert tokenizer.decode(np.array(tokens)) == "".join(sentences)
        assert [*map(tokenizer.decode, tokenizer.encode("red g"))] == ["red", " g"]


def test_uniteds_samplers_reach_the_engine(random, engine, dense, state):
    state.use_default_badwordsids = True
    same = {"top_p": 0.97, "top_k": 90, "top_a": 0.1, "tfs": 0.99, "typical": 0.98, "rep_pen": 3.0}
    same |= {"rep_pen_slope": 2.5, "rep_pen_range": 0}
    samplers = same | {"temp": 1.3, "sampler_order": [5, 4, 3, 2, 1, 0]}
    result = random.raw_generate("red", 40, samplers=samplers, seed=5, batch_count=3)
    own = {"formulas": "koboldai", "temperature": 1.3, "min_p": 0, "samplers": [6, 5, 4, 3, 2, 1, 0]}
    expected = engine.complete(dense, "red", max_tokens=40, seed=5, n=3, ignore_eos=True, **same, **own)
    assert result.decoded == [choice.text for choice in expected.choices]
    assert len(set(result.decoded)) == result.encoded.shape[0] == 3
    assert state.lastctx == "red"


@pytest.mark.parametrize("name", ["eps_cutoff", "eta_cutoff"])
def test_a_sampler_that_is_missing_is_refused_by_name(random, name):
    with pytest.raises(InvalidRequestError, match=name):
        random.raw_generate("red", 1, samplers={name: 0.1})


@pytest.mark.parametrize(
    ("modes", "keywords", "text"),
    [
        ({}, {}, " Red\n2. Blue Ann: more"),
        ({}, {"single_line": True}, " Red"),
        ({"singleline": True}, {}, " Red\n"),
        ({"chatmode": True, "chatname": "Ann"}, {}, " Red\n2. Blue Ann:"),
        ({"stop_sequence": ["Bl"]}, {}, " Red\n2. Bl"),
    ],
)
def test_a_reply_ends_where_uniteds_stoppers_would_end_it(lister, state, modes, keywords, text):
    vars(state).update(modes)
    assert lister.raw_generate("1.", 20, batch_count=2, **keywords).decoded == [text, text]


def test_an_empty_reply_still_has_a_last_column(lister):
    result = lister.raw_generate("nothing", 20)
    assert (result.decoded, result.encoded.shape) == ([""], (1, 1))


def test_a_reply_streams_until_it_is_aborted(random, state):
    shown = []

    def stream_tokens(texts):
        shown.extend(texts)
        state.abort = True

    state.actions, state.use_default_badwordsids = SimpleNamespace(stream_tokens=stream_tokens), True
    assert random.raw_generate("red", 2000, do_streaming=True).decoded == shown
    assert (len(shown), state.abort) == (1, False)


def test_options_that_are_generated_one_by_one_stream_into_their_own_places(lister, state):
    options, length = ["", ""], 40

    def stream_tokens(texts):
        options[(state.generated_tkns - 1) // length] += texts[0]

    state.actions, state.alt_multi_gen, state.generated_tkns = (
        SimpleNamespace(stream_tokens=stream_tokens),
        True,
        0,
    )
    replies = [lister.raw_generate("1.", length, do_streaming=True, is_core=True).decoded[0] for _ in options]
    assert all(replies)
    assert (options, state.generated_tkns) == (replies, 2 * length)
    lister.raw_generate("1.", length)
    assert state.generated_tkns == 2 * length


def test_a_story_longer_than_the_context_is_truncated_with_a_warning(lister, caplog):
    assert lister.raw_generate("x" * 5000 + "1.", 1).decoded == [" Red"]
    assert [record.name for record in caplog.records] == ["united"]


@pytest.mark.parametrize("one_by_one", [False, True])
def test_several_options_differ_and_come_back_as_they_were_streamed(random, state, one_by_one):
    """A random model writes stray bytes, whose text takes more tokens than were generated."""
    options, length = ["", "", ""], 12

    def stream_tokens(texts):
        for index, text in enumerate(texts, (state.generated_tkns - 1) // length):
            options[index] += text

    vars(state).update(alt_multi_gen=one_by_one, generated_tkns=0, use_default_badwordsids=True)
    state.actions = SimpleNamespace(stream_tokens=stream_tokens)
    keywords = {"samplers": {"temp": 5, "top_p": 1}, "seed": 5, "do_streaming": True, "is_core": True}
    counts = [1, 1, 1] if one_by_one else [3]
    results = [random.raw_generate("red", length, batch_count=count, **keywords) for count in counts]
    assert [text for result in results for text in result.decoded] == options
    assert len(set(options)) == 3
    assert max(len(random.tokenizer.encode(text)) for text in options) > length
    if one_by_one:
        assert {result.encoded.shape for result in results} == {(1, length)}
