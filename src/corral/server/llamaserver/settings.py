"""llama-server's defaults, and options under the names by which it reports them."""

from corral.apis.common.encoding import Json
from corral.apis.llamaserver.protocol import RANDOM_SEED
from corral.catalog import ModelFile
from corral.core.options import Options

DEFAULTS = Options.from_keywords({"dry_penalty_last_n": 64})
"""The others are Corral's too."""

_SAME_NAME = {
    *("temperature", "dynatemp_range", "dynatemp_exponent"),
    *("top_k", "top_p", "min_p", "top_n_sigma", "typical_p"),
    *("xtc_probability", "xtc_threshold", "adaptive_target", "adaptive_decay", "samplers"),
    *("repeat_last_n", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("mirostat", "mirostat_tau", "mirostat_eta", "stop", "n_keep", "ignore_eos"),
}


def defaults_of(file: ModelFile) -> Options:
    own = {name: value for name, value in file.defaults.items() if name in Options.model_fields}
    return Options.from_keywords(own).over(DEFAULTS)


def settings(options: Options) -> Json:
    length = -1 if options.max_tokens is None else options.max_tokens
    return options.model_dump(include=_SAME_NAME) | {
        "seed": RANDOM_SEED if options.seed is None else options.seed,
        "n_predict": length,
        "max_tokens": length,
        "n_probs": options.logprobs or 0,
        "grammar": options.grammar or "",
        "logit_bias": [{"token": token, "bias": bias} for token, bias in options.logit_bias.items()],
        "lora": [adapter.model_dump() for adapter in options.adapters],
    }
