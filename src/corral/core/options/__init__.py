"""What a request may ask of generation, in groups. `Options` has them all."""

from corral.config.options import Options

__all__ = ["Options"]
