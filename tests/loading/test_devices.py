import pytest

from corral.config.model import Settings
from corral.llama import devices


@pytest.mark.parametrize(
    ("accelerator", "kinds", "warns"),
    [
        ("cuda,auto", ["rocm"], False),
        ("metal,auto", ["rocm"], True),
        ("metal, Vulkan,auto", ["vulkan"], True),
        ("metal,cpu", [], True),
    ],
)
def test_of_several_accelerators_the_first_that_is_found_is_used(accelerator, kinds, warns, caplog):
    found = [devices.Device(0, kind, "card", True, kind == "vulkan", 0, 0) for kind in ("vulkan", "rocm")]
    assert [gpu.kind for gpu in devices.choose(Settings(accelerator=accelerator), found)] == kinds
    assert ("finds no metal device" in caplog.text) == warns
