"""Options: other programs' spellings and forms, refusals, and a model's defaults."""

import pytest

from corral import InvalidRequestError, Options
from corral.config.options import USUAL_ORDER


@pytest.mark.parametrize(
    ("sent", "name", "value"),
    [
        ({"max_new_tokens": 7, "n_predict": 7, "num_predict": 7}, "max_tokens", 7),
        ({"sampler_seed": 0}, "seed", None),
        ({"seed": 0, "sampler_seed": 5}, "seed", 0),
        ({"num_predict": -2}, "max_tokens", None),
        ({"repeat_penalty": 1, "rep_pen": 1.2, "repetition_penalty": 1.1}, "repeat_penalty", 1.2),
        ({"stop": [], "stopping_strings": ["a"]}, "stop", ("a",)),
        ({"grammar": "", "grammar_string": "g", "guided_grammar": None}, "grammar", "g"),
        ({"ban_eos_token": False, "use_default_badwordsids": True}, "ignore_eos", False),
        ({"banned_strings": ["a"], "banned_tokens": ["b"]}, "banned_strings", ("b",)),
        ({"negative_prompt": "a", "negative_prompt_scale": 0}, "guided", False),
        ({"negative_prompt": "", "guidance_scale": 2}, "guided", False),
        ({"dry_sequence_breakers": '["\\n", "*"]'}, "dry_sequence_breakers", ("\n", "*")),
        ({"custom_token_bans": "1, 22,"}, "custom_token_bans", (1, 22)),
        ({"custom_token_bans": ""}, "custom_token_bans", ()),
        ({"logit_bias": [[1, 2.5], [2, False], [3, 0]]}, "logit_bias", {1: 2.5, 2: -1e30, 3: 0}),
        ({"sampler_order": [6, 2]}, "samplers", ("dry", "penalties", "top_p", "min_p", "xtc")),
        (
            {"samplers": ["Top-K", "typ_p", "adaptive_p", "temp"]},
            "samplers",
            ("top_k", "typical_p", "temperature"),
        ),
        ({"samplers": []}, "samplers", USUAL_ORDER),
        ({"num_ctx": 0, "n_keep": 0, "memory": ""}, "trims", False),
        ({"num_keep": 4}, "trims", True),
        ({"num_keep": 4, "truncate": False}, "trims", False),
    ],
    ids=str,
)
def test_what_other_programs_clients_send(sent, name, value):
    options = Options.from_keywords(sent)
    assert getattr(options, name) == value
    assert (
        Options.model_validate_json(options.model_dump_json(exclude_unset=True)).model_dump()
        == options.model_dump()
    )


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ({"cutstrings": ["a", "(?=b)"]}, r"cutstrings: '\(\?=b\)' is not an RE2 pattern"),
        ({"extract_regex": "("}, "extract_regex: .* not an RE2 pattern"),
        ({"sampler_order": [7]}, "sampler_order: 7 is not a sampler"),
        ({"samplers": ["infill"]}, "samplers: 'infill' is not a sampler"),
        ({"rep_pen": "much"}, "rep_pen: "),
        ({"logit_bias": [1, 2]}, "logit_bias: give a map"),
        ({"dry_sequence_breakers": "["}, "dry_sequence_breakers: give a list"),
        ({"banned_tokens": "a" * 1001}, "banned_tokens: an entry is longer"),
        ({"banned_strings": ["a"] * 769}, "banned_strings: .* at most 768"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_value_is_refused_under_the_name_that_was_sent(sent, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Options.from_keywords(sent)


def test_a_models_defaults_lie_under_a_request():
    defaults = Options(temperature=0.1, top_k=3, stopwords=["a", "b"], grammar="g", max_tokens=9)
    merged = Options(temperature=0.8, stop=["b", "c"], grammar="", max_tokens=-1).over(defaults)
    assert (merged.temperature, merged.top_k, merged.stop) == (0.8, 3, ("a", "b", "c"))
    assert (merged.grammar, merged.max_tokens) == ("g", 9)
    assert Options(min_p=0).over(defaults).over(Options(top_k=9, top_p=0.5, min_p=1)).given(Options) == (
        defaults.given(Options) | {"top_p": 0.5, "min_p": 0}
    )
    constrained = Options(regex="r").over(defaults)
    assert (constrained.regex, constrained.grammar) == ("r", None)


def test_formulas_resolve_from_the_merged_options():
    from_model_file = Options(formulas="koboldcpp")
    assert Options(top_k=3).over(from_model_file).formula_rules.max_candidates == 3000
    assert Options(formulas="llama.cpp").over(from_model_file).formula_rules.max_candidates is None
