"""A program that prints llama.cpp's version, CPU features and devices as JSON, for `corral doctor`.

It runs in a process of its own, because a build that does not suit the machine crashes.
"""

import json
from dataclasses import asdict

from corral.llama import devices, library


def main() -> None:
    found = [asdict(device) for device in devices.find_all()]
    print(json.dumps({"version": library.version(), "features": library.features(), "devices": found}))


if __name__ == "__main__":
    main()
