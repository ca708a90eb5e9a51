"""The classes of backend.proto. It is compiled on import, so they always suit the installed gRPC."""

import sys
from pathlib import Path

import grpc

MESSAGE_BYTES = 50 * 2**20

# gRPC looks for a .proto along the import path, which lacks this package in some kinds of install.
sys.path.append(str(Path(__file__).parents[3]))
try:
    messages, services = grpc.protos_and_services("corral/backends/external/backend.proto")
finally:
    sys.path.pop()
