"""A stand-in for the parts of KoboldAI United that a backend uses, written from a reading of its source."""

import logging
import sys
from types import SimpleNamespace

import numpy as np

SAMPLERS = {
    "temp": 0.5, "top_p": 0.9, "top_k": 0, "top_a": 0.0, "tfs": 1.0, "typical": 1.0,
    "rep_pen": 1.1, "rep_pen_slope": 0.7, "rep_pen_range": 1024, "eps_cutoff": 0.0, "eta_cutoff": 0.0,
    "sampler_order": [6, 0, 7, 8, 1, 2, 3, 4, 5],
}  # fmt: skip


class InferenceModel:
    def __init__(self):
        self.abort, self.gen_state, self.tokenizer = False, {}, None

    def load(self):
        self._load(save_model=False, initial_load=False)

    def raw_generate(self, prompt, max_new, do_streaming=False, samplers=None, is_core=False, **keywords):
        sys.modules["utils"].koboldai_vars.inference_config = SimpleNamespace(do_core=is_core)
        self.gen_state["do_streaming"] = do_streaming
        return self._raw_generate(
            prompt_tokens=np.array(self.tokenizer.encode(prompt)),
            max_new=max_new,
            gen_settings=SimpleNamespace(**SAMPLERS | (samplers or {})),
            tpu_dynamic_inference=False,
            **keywords,
        )


class GenerationResult:
    def __init__(self, model, out_batches, prompt, is_whole_generation, single_line=False):
        self.encoded, self.decoded = out_batches, [*map(model.tokenizer.decode, out_batches)]
        if single_line:
            self.decoded = [text.partition("\n")[0] for text in self.decoded]
            self.encoded = np.array(model.tokenizer(self.decoded).input_ids)


def modules():
    inference = SimpleNamespace(InferenceModel=InferenceModel, GenerationResult=GenerationResult)
    return {
        "modeling": SimpleNamespace(inference_model=inference),
        "modeling.inference_model": inference,
        "utils": SimpleNamespace(koboldai_vars=SimpleNamespace(), decodenewlines=str),
        "logger": SimpleNamespace(logger=logging.getLogger("united")),
    }
