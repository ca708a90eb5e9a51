"""Settings that do not suit a model or this machine: each is refused or reported, and none is ignored."""

from collections.abc import Iterator, Sequence

from corral.config.load_spec import LoadSpec
from corral.config.model import PositionSettings
from corral.core.errors import ModelError
from corral.core.settings import Settings
from corral.llama import header, probe
from corral.llama.devices import Device
from corral.llama.structure import ModelBase

_FOR_GPUS = ("gpu_layers", "gpus", "main_gpu", "tensor_split", "split_mode", "low_vram")
_FOR_YARN = ("yarn_beta_fast", "yarn_beta_slow")
_FOR_GENERATING = ("n_draft", "draft_model", "batch_tokens", "prompt_cache_path", "context_shift")


def refuse_what_cannot_work(loading: LoadSpec) -> None:
    path, settings = loading.parts[0], loading.settings
    if settings.reranking and not any(header.read(part).has_classifier for part in loading.parts):
        raise ModelError(f"{path} has no classifier, so it cannot rerank. Leave out reranking.")
    if settings.changes_metadata:
        probe.check(path, settings)


def without_effect(model: ModelBase, gpus: Sequence[Device]) -> Iterator[str]:
    settings, name = model.settings, model.path.name
    yield from settings.unused()
    if not gpus:
        yield from _idle(settings, _FOR_GPUS, "no GPU is in use; `corral doctor` lists the devices")
    elif len(gpus) > 1 and settings.split_mode != "row":
        yield from _idle(settings, ["main_gpu"], "the model is split by layers; set split_mode to none")
    if not model.has_rope:
        yield from _idle(
            settings, [*PositionSettings.model_fields.keys() - {"auto_rope"}], f"{name} has no RoPE"
        )
    elif (settings.rope_scaling or model.own_rope("scaling.type")) != "yarn" and not settings.yarn_ext_factor:
        yield from _idle(settings, _FOR_YARN, "rope_scaling is not yarn")
    if model.pools:
        yield from _idle(settings, _FOR_GENERATING, f"{name} does not generate text")
    elif not settings.embeddings:
        yield from _idle(settings, ["pooling"], "embeddings is off")
    if not settings.lora:
        yield from _idle(settings, ["lora_scale"], "no lora is set")


def beyond_training(model: ModelBase) -> Iterator[str]:
    context, own = model.settings.context or 0, model.own_context
    if model.has_rope and 0 < own < context and "rope_freq_base" not in model.rope:
        yield (
            f"The context of {context} is longer than the {own} tokens that {model.path.name} is fit for, and its "
            "replies may turn to nonsense beyond those. Lower it, or set rope_freq_scale or auto_rope."
        )


def _idle(settings: Settings, names: Sequence[str], reason: str) -> Iterator[str]:
    if given := sorted(name for name in names if getattr(settings, name)):
        yield f"{', '.join(given)} {'does' if len(given) == 1 else 'do'} nothing here: {reason}."
