"""Helpers for tests that send raw request bodies and read raw streams."""

import json


def force(text):
    """Return the option that forces the reply to be `text`."""
    return {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}"}


def events(text):
    """Parse the data of server-sent events. It splits at every Unicode line break, as the least careful clients do."""
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


# SillyTavern's Text Completion body, with the keys and types that its source gives every backend.
TAVERN = {
    "prompt": "Once upon a time",
    **dict.fromkeys(("max_new_tokens", "max_tokens", "n_predict", "num_predict"), 30),
    **dict.fromkeys(("truncation_length", "num_ctx"), 8192),
    **dict.fromkeys(("rep_pen", "repetition_penalty", "repeat_penalty"), 1.1),
    **dict.fromkeys(("rep_pen_range", "repetition_penalty_range", "repeat_last_n", "dry_penalty_last_n"), 0),
    **dict.fromkeys(("typical_p", "typical", "tfs", "rep_pen_slope", "guidance_scale", "smoothing_curve"), 1),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "skew", "min_tokens", "top_a", "min_keep"), 0),
    **dict.fromkeys(("mirostat", "mirostat_mode", "nsigma", "top_n_sigma", "max_tokens_second"), 0),
    **dict.fromkeys(("smoothing_factor", "dry_multiplier", "xtc_probability"), 0),
    **dict.fromkeys(("stop", "stopping_strings"), ("\nUser:", " blue")),
    **dict.fromkeys(("add_bos_token", "skip_special_tokens", "include_reasoning"), True),
    **dict.fromkeys(("ban_eos_token", "ignore_eos"), False),
    "temperature": 0.7,
    "top_p": 0.5,
    "top_k": 40,
    "min_p": 0,
    "xtc_threshold": 0.1,
    "dry_allowed_length": 2,
    "dry_base": 1.75,
    "dry_sequence_breakers": ["\n", ":", '"', "*"],
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "adaptive_target": -0.01,
    "adaptive_decay": 0.9,
    "custom_token_bans": "",
    "banned_strings": [],
    "negative_prompt": "",
    "api_server": "http://127.0.0.1",
}
