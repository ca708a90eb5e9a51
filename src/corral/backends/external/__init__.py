"""Any program that speaks LocalAI's gRPC protocol. Needs the extra `grpc`."""

from corral.backends.external.loader import Loader

__all__ = ["Loader"]
