"""The backend that runs a model in any program that speaks LocalAI's gRPC protocol. It needs the `grpc` extra."""

from corral.backends.external.loader import Loader

__all__ = ["Loader"]
