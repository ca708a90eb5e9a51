"""The gRPC `messages` and `services` of backend.proto, for Corral and for those who write a backend.

The file is compiled on import, so the classes always suit the installed version of gRPC.
"""

import sys
from pathlib import Path

import grpc

MESSAGE_BYTES = 50 * 2**20
"""The size limit of one message, in either direction."""

# gRPC looks for a .proto along the import path, which lacks this package in some kinds of install.
sys.path.append(str(Path(__file__).parents[3]))
try:
    messages, services = grpc.protos_and_services("corral/backends/external/backend.proto")
finally:
    sys.path.pop()
