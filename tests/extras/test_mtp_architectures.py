"""A head for multi-token prediction never changes a reply, on any architecture that has one."""

from functools import partial

import pytest

from corral.engine.spec_decode import mtp
from corral.llama.mtp_context import MTPContext
from tests import architectures
from tests.engine import mtp_traffic
from tests.engine.test_reuse_is_exact import assert_exercised, play_on_library


@pytest.mark.parametrize("arch", [*architectures.WITH_MTP_BLOCK, "gemma4"])
def test_replies_equal_those_without_a_head(arch, tmp_path, monkeypatch):
    model, head = mtp_traffic.load(tmp_path, arch)
    mtp_traffic.assert_replies_equal_those_without_a_head(model, head)
    # Under random traffic too, with a head that keeps stopping and starting.
    for name in ("_IDLE_STEPS", "_MAX_MISSES", "_FIRST_REST_STEPS", "_MAX_REST_STEPS"):
        monkeypatch.setattr(mtp, name, 4)
    kind, with_head = mtp_traffic.kind_of(model), partial(MTPContext, head=head)
    cases = (("outputs", 1), ("cells", 3), ("slots", 7))
    assert_exercised([play_on_library(model, kind, scarce, seed, with_head) for scarce, seed in cases], None)
