"""Prints what this build of llama.cpp is and finds, as JSON. It is run as a process, since a bad build crashes."""

import json
from dataclasses import asdict

from corral.llama import devices, library

if __name__ == "__main__":
    found = [asdict(device) for device in devices.found()]
    print(json.dumps({"version": library.version(), "features": library.features(), "devices": found}))
