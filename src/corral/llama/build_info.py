"""A program that prints llama.cpp's version, CPU features and devices, and our kernels, as JSON, for `corral doctor`.

It runs in a process of its own, because a build that does not suit the machine crashes.
"""

import json
from dataclasses import asdict

from corral.llama import devices, hooks, library, native


def main() -> None:
    found = [asdict(device) for device in devices.find_all()]
    build = {"version": library.version(), "features": library.features(), "devices": found}
    kernels = {"instruction_sets": native.instruction_sets(), "why_no_kernels": hooks.why_unavailable()}
    print(json.dumps(build | kernels))


if __name__ == "__main__":
    main()
