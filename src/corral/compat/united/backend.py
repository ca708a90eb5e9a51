"""The model backend that KoboldAI United calls. No other module imports United's code.

United's forks differ in their settings, so a setting that one lacks counts as off.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from corral.catalog import Step
from corral.catalog.filenames import model_stem
from corral.client.engine import Engine
from corral.compat.united import form
from corral.compat.united.tokenizer import Tokenizer, padded
from corral.config.options import Options
from corral.core.errors import InvalidRequestError
from corral.core.events import Delta
from corral.core.requests import Generate

utils: Any = import_module("utils")
modeling: Any = import_module("modeling.inference_model")
logger: Any = import_module("logger").logger

_SAMPLERS = ("top_p", "top_k", "top_a", "tfs", "typical", "rep_pen", "rep_pen_slope", "rep_pen_range")
# Ids in United's sampler order: the repetition penalty, and the epsilon and eta cutoffs.
_PENALTY_ID, _CUTOFF_IDS = 6, (7, 8)
_ADVENTURE_STOPS = ("> You", "You:", "\n\n You", "\n\nYou", ". You")


class model_backend(modeling.InferenceModel):  # type: ignore[misc]
    """Runs a GGUF model for KoboldAI United, which prescribes this class's name and its methods.

    United calls `is_valid` to build its menu, `get_requested_parameters` to draw the load form, and
    `set_input_parameters` with the form's values. Its base class then calls `_load` and `_raw_generate`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.model_name = "Corral"
        self._form_values: form.FormValues | None = None
        self._engine: Engine | None = None

    def is_valid(self, model_name: str, model_path: str | None, menu_path: str) -> bool:
        """Say whether `model_path` is a GGUF model, or a folder that holds one."""
        return bool(form.models_in(model_path))

    def get_requested_parameters(
        self,
        model_name: str,
        model_path: str | None,
        menu_path: str,
        parameters: Mapping[str, Any] | None = None,
    ) -> list[form.Field]:
        """Return the fields of the load form, filled in with any `parameters` that United already has."""
        return form.fields(model_path, parameters or {})

    def set_input_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Check the load form's values, and keep them for the next load."""
        self._form_values = form.FormValues.read(parameters)
        self.model_name = model_stem(Path(self._form_values.model_file))

    def _load(self, save_model: bool, initial_load: bool) -> None:
        if not self._form_values:
            raise InvalidRequestError("No model is chosen. Call set_input_parameters before load.")
        self.unload()
        self._model, self._options = self._form_values.model_file, self._form_values.options
        engine = Engine()
        try:
            engine.load(self._model, progress=_show_progress, **self._form_values.settings)
            self.tokenizer = Tokenizer(engine, self._model)
        except BaseException:
            engine.close()
            raise
        self._engine = engine

    def unload(self) -> None:
        """Unload the model and end its worker process, if one is loaded."""
        engine, self._engine = self._engine, None
        if not engine:
            return
        # Otherwise United would count the story's tokens with this tokenizer until the next model has loaded.
        if getattr(utils.koboldai_vars, "tokenizer", None) is self.tokenizer:
            utils.koboldai_vars.tokenizer = None
        engine.close()

    def _raw_generate(
        self,
        prompt_tokens: Any,
        max_new: int,
        gen_settings: Any,
        single_line: bool = False,
        batch_count: int = 1,
        seed: int | None = None,
        **_: Any,
    ) -> Any:
        """Generate `batch_count` completions, and return their tokens as United's `GenerationResult`."""
        if not self._engine:
            raise InvalidRequestError("No model is loaded. Load one from United's menu.")
        state = utils.koboldai_vars
        state.lastctx = prompt = utils.decodenewlines(self.tokenizer.decode(prompt_tokens))
        tokens_before = getattr(state, "generated_tkns", 0)
        one_by_one = getattr(state, "alt_multi_gen", False) and state.inference_config.do_core
        if one_by_one and seed is not None:  # United gives every option the same seed.
            seed += tokens_before // max_new
        request_options = {"max_tokens": max_new, "n": batch_count, "seed": seed, "truncate": True}
        sampling = _sampling_options(gen_settings, state) | _stop_options(state, single_line)
        texts = [""] * batch_count
        sampled: list[list[int]] = [[] for _ in texts]
        for delta in self._deltas(
            self._engine, prompt, Options.from_keywords(self._options | request_options | sampling)
        ):
            texts[delta.index] += delta.text
            sampled[delta.index] += delta.tokens
            _set_generated_tokens(tokens_before + max(1, *map(len, sampled)))
            self._show(delta, batch_count)
        if one_by_one:
            # United tells the options apart by this count, as though each took all its tokens.
            _set_generated_tokens(tokens_before + max_new)
            rows = self._option_row(texts[0], sampled[0], max_new)
        else:
            rows = np.array(self.tokenizer(texts).input_ids)
        return modeling.GenerationResult(
            model=self,
            out_batches=rows,
            prompt=prompt_tokens,
            is_whole_generation=True,
            single_line=single_line,
        )

    def _deltas(self, engine: Engine, prompt: str, options: Options) -> Iterator[Delta]:
        """Yield the reply's deltas until it ends or the user aborts it."""
        state = utils.koboldai_vars
        with closing(
            engine.events(self._model, Generate([prompt], options, return_token_ids=True))
        ) as events:
            for event in events:
                if getattr(self, "abort", False) or getattr(state, "abort", False):
                    self.abort = state.abort = False
                    return
                if isinstance(event, Delta):
                    yield event

    def _show(self, delta: Delta, batch_count: int) -> None:
        """Log a delta's warning, and stream its text to United's page."""
        if delta.warning:
            logger.warning(delta.warning)
        if delta.text and self.gen_state.get("do_streaming"):
            texts = [delta.text if index == delta.index else "" for index in range(batch_count)]
            utils.koboldai_vars.actions.stream_tokens(texts)

    def _option_row(self, text: str, sampled: list[int], width: int) -> Any:
        """Return one option as a tensor of one row, since United joins the options with `torch.cat`."""
        tokens = self.tokenizer.encode(text)
        if len(tokens) > width:  # A model can spell a text in fewer tokens than its tokenizer does.
            tokens = sampled[:width]
            while not text.startswith(self.tokenizer.decode(tokens)):  # An end token is not part of the text.
                tokens.pop()
        return import_module("torch").tensor([padded(tokens, width)])


def _set_generated_tokens(count: int) -> None:
    """Move United's count of a story's new tokens. A generation beside the story, such as a summary, leaves it be."""
    if utils.koboldai_vars.inference_config.do_core:
        utils.koboldai_vars.generated_tkns = count


def _show_progress(step: Step) -> None:
    """Move United's loading bar. It counts layers, so a percentage is shown as so many of 100 layers."""
    if step.total_bytes:
        utils.koboldai_vars.total_layers = 100
        utils.koboldai_vars.loaded_layers = 100 * step.done_bytes // step.total_bytes


def _sampling_options(gen_settings: Any, state: Any) -> dict[str, Any]:
    """Convert United's sampler settings to Corral's options. `state` is United's `koboldai_vars`."""
    for holder, name in (
        (gen_settings, "eps_cutoff"),
        (gen_settings, "eta_cutoff"),
        (state, "use_alt_rep_pen"),
    ):
        if getattr(holder, name, False):
            raise InvalidRequestError(
                f"{name} is not supported by Corral. Turn it off in the sampler settings."
            )
    order = [sampler for sampler in gen_settings.sampler_order if sampler not in _CUTOFF_IDS]
    return {name: getattr(gen_settings, name) for name in _SAMPLERS} | {
        "formulas": "koboldai",
        "temperature": gen_settings.temp,
        "min_p": 0,
        # Presets from before the penalty had an id apply it first.
        "sampler_order": order if _PENALTY_ID in order else [_PENALTY_ID, *order],
        "ignore_eos": getattr(state, "use_default_badwordsids", False),
    }


def _stop_options(state: Any, single_line: bool) -> dict[str, Any]:
    """Return the stop strings that United's own stoppers watch for. They stay in the reply, which United trims."""
    texts = [*(getattr(state, "stop_sequence", None) or ())]
    if single_line or getattr(state, "singleline", False):
        texts.append("\n")
    if getattr(state, "chatmode", False):
        texts.append(f"{state.chatname}:")
    if getattr(state, "adventure", False):
        texts += _ADVENTURE_STOPS
    return {"stop": [text for text in texts if text], "trim_stop": False}
