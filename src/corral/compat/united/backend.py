"""The class that United calls. Only this module imports United's."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from corral.catalog import Step
from corral.catalog.filenames import model_stem
from corral.client import inputs
from corral.client.engine import Engine
from corral.compat.united import form
from corral.compat.united.tokenizer import Tokenizer
from corral.config.options import Options
from corral.core.errors import InvalidRequestError
from corral.core.events import Delta

utils: Any = import_module("utils")
modeling: Any = import_module("modeling.inference_model")
logger: Any = import_module("logger").logger

_SAMPLERS = ("top_p", "top_k", "top_a", "tfs", "typical", "rep_pen", "rep_pen_slope", "rep_pen_range")
_PENALTY, _CUTOFFS = 6, (7, 8)
_ADVENTURE_STOPS = ("> You", "You:", "\n\n You", "\n\nYou", ". You")


class model_backend(modeling.InferenceModel):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.model_name = "Corral"
        self._filled: form.Filled | None = None
        self._engine: Engine | None = None

    def is_valid(self, model_name: str, model_path: str | None, menu_path: str) -> bool:
        return bool(form.models_in(model_path))

    def get_requested_parameters(
        self,
        model_name: str,
        model_path: str | None,
        menu_path: str,
        parameters: Mapping[str, Any] | None = None,
    ) -> list[form.Field]:
        return form.fields(model_path, parameters or {})

    def set_input_parameters(self, parameters: Mapping[str, Any]) -> None:
        self._filled = form.Filled.read(parameters)
        self.model_name = model_stem(Path(self._filled.model_file))

    def _load(self, save_model: bool, initial_load: bool) -> None:
        if not self._filled:
            raise InvalidRequestError("No model is chosen. Call set_input_parameters before load.")
        self.unload()
        self._model, self._options = self._filled.model_file, self._filled.options
        engine = Engine()
        try:
            engine.load(self._model, progress=_show_progress, **self._filled.settings)
            self.tokenizer = Tokenizer(engine, self._model)
        except BaseException:
            engine.close()
            raise
        self._engine = engine

    def unload(self) -> None:
        engine, self._engine = self._engine, None
        if not engine:
            return
        # United would count the story's tokens with it until the next model has loaded.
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
        if not self._engine:
            raise InvalidRequestError("No model is loaded. Load one from United's menu.")
        state = utils.koboldai_vars
        state.lastctx = prompt = utils.decodenewlines(self.tokenizer.decode(prompt_tokens))
        asked = {"max_tokens": max_new, "n": batch_count, "seed": seed, "truncate": True}
        steering = _sampling_options(gen_settings, state) | _stop_options(state, single_line)
        texts = [""] * batch_count
        for delta in self._deltas(
            self._engine, prompt, Options.from_keywords(self._options | asked | steering)
        ):
            texts[delta.index] += delta.text
            self._show(delta, batch_count)
        rows = self._rows(texts, max_new)
        return modeling.GenerationResult(
            model=self,
            out_batches=rows,
            prompt=prompt_tokens,
            is_whole_generation=True,
            single_line=single_line,
        )

    def _deltas(self, engine: Engine, prompt: str, options: Options) -> Iterator[Delta]:
        """Until the reply ends, or the user aborts it."""
        state = utils.koboldai_vars
        with closing(engine.events(self._model, inputs.complete(prompt, options))) as events:
            for event in events:
                if getattr(self, "abort", False) or getattr(state, "abort", False):
                    self.abort = state.abort = False
                    return
                if isinstance(event, Delta):
                    yield event

    def _show(self, delta: Delta, batch_count: int) -> None:
        if delta.warning:
            logger.warning(delta.warning)
        if delta.text and self.gen_state.get("do_streaming"):
            texts = [delta.text if index == delta.index else "" for index in range(batch_count)]
            utils.koboldai_vars.actions.stream_tokens(texts)

    def _rows(self, texts: list[str], max_new: int) -> Any:
        if getattr(utils.koboldai_vars, "alt_multi_gen", False):
            # United then asks for one reply at a time, and joins them with `torch.cat`.
            return import_module("torch").tensor(self.tokenizer(texts, max_new).input_ids)
        return np.array(self.tokenizer(texts).input_ids)


def _show_progress(step: Step) -> None:
    """United's bar counts layers, and takes percent as well."""
    if step.total_bytes:
        utils.koboldai_vars.total_layers = 100
        utils.koboldai_vars.loaded_layers = 100 * step.done_bytes // step.total_bytes


def _sampling_options(gen_settings: Any, state: Any) -> dict[str, Any]:
    """`state` is United's `koboldai_vars`."""
    for holder, name in (
        (gen_settings, "eps_cutoff"),
        (gen_settings, "eta_cutoff"),
        (state, "use_alt_rep_pen"),
    ):
        if getattr(holder, name, False):
            raise InvalidRequestError(
                f"{name} is not supported by Corral. Turn it off in the sampler settings."
            )
    order = [sampler for sampler in gen_settings.sampler_order if sampler not in _CUTOFFS]
    return {name: getattr(gen_settings, name) for name in _SAMPLERS} | {
        "formulas": "koboldai",
        "temperature": gen_settings.temp,
        "min_p": 0,
        # Presets from before the penalty had an id apply it first.
        "sampler_order": order if _PENALTY in order else [_PENALTY, *order],
        "ignore_eos": getattr(state, "use_default_badwordsids", False),
    }


def _stop_options(state: Any, single_line: bool) -> dict[str, Any]:
    """What United's own stoppers watch for. They leave it in the reply, and United trims it later."""
    texts = [*(getattr(state, "stop_sequence", None) or ())]
    if single_line or getattr(state, "singleline", False):
        texts.append("\n")
    if getattr(state, "chatmode", False):
        texts.append(f"{state.chatname}:")
    if getattr(state, "adventure", False):
        texts += _ADVENTURE_STOPS
    return {"stop": [text for text in texts if text], "trim_stop": False}
