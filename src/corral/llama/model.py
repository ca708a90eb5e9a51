"""A model with its weights, its vocabulary and its adapters."""

import logging
from pathlib import Path

import llama_cpp

from corral.core.errors import ModelError
from corral.core.settings import Settings
from corral.llama import lora, overrides, params
from corral.llama.params import Placement, Progress
from corral.llama.shape import STEP_TOKENS, ContextSize
from corral.llama.structure import ModelBase
from corral.llama.vocab import LlamaVocab

log = logging.getLogger(__name__)

# Keys that Corral reads and libllama may not.
_OUR_KEYS = ("tokenizer.chat_template", "tokenizer.ggml.normalizer.nfc")


class Model(ModelBase):
    """Lives as long as its process: ending the worker is what frees it."""

    def __init__(
        self,
        path: Path,
        settings: Settings | None = None,
        placement: Placement | None = None,
        progress: Progress | None = None,
    ) -> None:
        settings, placement = settings or Settings(), placement or Placement()
        metadata = overrides.resolve_overrides(path, settings)
        super().__init__(path, settings, metadata, params.for_model(settings, placement, metadata, progress))
        self._report()
        vocab = llama_cpp.llama_model_get_vocab(self.handle)
        if not vocab or llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise ModelError(f"{path} has no tokenizer, so it is no language model. Choose another file.")
        self.vocab = LlamaVocab(vocab, composes=self.metadata("tokenizer.ggml.normalizer.nfc") == "true")
        self.adapters = lora.load(self.handle, settings)
        self.threads, self.gpus = placement.threads, placement.gpus
        self.step_tokens = settings.batch_tokens or STEP_TOKENS
        self.device = placement.gpus[0].handle if placement.gpus else None

    def _report(self) -> None:
        """What libllama could not do, and went on without."""
        for key in self.overrides:
            if f"'{key}' = " not in self._log and not key.startswith(_OUR_KEYS):
                log.warning("The override of %s does nothing: %s does not use that key.", key, self.path.name)
        if "failed to mlock" in self._log:
            log.warning("The weights of %s cannot be locked in memory. Raise `ulimit -l`.", self.path.name)

    def new_context(self, shape: ContextSize) -> llama_cpp.llama_context_p:
        handle = super().new_context(shape)
        lora.apply(handle, self.adapters)
        return handle

    def template(self, name: str | None = None) -> str | None:
        return self.metadata("tokenizer.chat_template" + (f".{name}" if name else ""))
