"""Finds a model's head for multi-token prediction (MTP), and gets it ready to draft.

Nobody asks for a head, so one that cannot be used is left out with a line in the log, and the model loads without it.
"""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from corral.config.load_spec import LoadSpec
from corral.engine.config import SchedulerConfig
from corral.engine.sched.cost_model import StepCostModel
from corral.engine.spec_decode.mtp import MTPDrafter
from corral.llama import library
from corral.llama.model import UnallocatedModel
from corral.llama.mtp_context import MTPContext
from corral.llama.mtp_head import UnallocatedHead

log = logging.getLogger(__name__)


def open_head(spec: LoadSpec, model: UnallocatedModel) -> UnallocatedHead | None:
    """Return the head that the model is to draft with, if any. Raise `ModelError` if it has one that cannot be used.

    A head in the model's file goes before one beside it, since it needs no second copy of the embeddings.
    """
    settings = model.settings
    if not (settings.mtp and settings.drafts) or spec.draft_model or model.is_pooling:
        return None
    # A file may count the layers of a head that its converter left out.
    if model.mtp_layers and model.has_tensor(f"blk.{model.layers}.nextn.eh_proj.weight"):
        return UnallocatedHead(model)
    return UnallocatedHead(model, spec.mtp_head) if spec.mtp_head else None


def report_left_out(model: Path, reason: object) -> None:
    log.warning("%s runs without its MTP head. %s", model.name, reason)


def build_drafter(
    context: MTPContext, config: SchedulerConfig, apply_kv_ops: Callable[[], None]
) -> MTPDrafter:
    """Return the drafter of an empty context, after two drafts that page the head in and give a first timing."""
    for position in range(2):
        context.add(0, position, [0], outputs=1)
        context.decode()
        context.catch_up([0])
        drafted: list[int] = []
        started = time.perf_counter()
        context.draft({0: 0}, lambda sequence, _: drafted.append(sequence))  # noqa: B023 (called at once)
        seconds = time.perf_counter() - started
        if not drafted:
            raise library.error("llama.cpp cannot run it", "")
    context.truncate_kv(0, 0)
    return MTPDrafter(context, StepCostModel(seconds, config.device), apply_kv_ops)
